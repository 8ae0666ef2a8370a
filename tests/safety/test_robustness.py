"""Exceptions, threads, memory, pickling and depth."""

import gc
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import ONE, PER_DEVICE, across, agrees_with_eager, call
from support import MODES, Box, Gain, Meter, Tied, close, get, put, refused, using

import compat

ROOT = Path(compat.__file__).parents[1]
OURS = [ROOT / name for name in ("compat", "compat_engine", "graph_mode", "tree_mode")]


@across()
def test_exception_changes_nothing_and_the_next_call_works(wrap, mode):
    failures = [KeyError("mine")]

    def f(m, x):
        y = m(x)
        if failures:
            m.sizes.append(2)
            m.extra = 1
            raise failures.pop()
        return y

    model, wrapped = Meter(), wrap(f)
    model.sizes = [1]
    with refused(model, error=KeyError, match="mine"):
        wrapped(model, ONE)
    switches = compat.set_graph_mode, compat.set_graph_updates
    assert tuple(switch.current_value() for switch in switches) == MODES[mode]
    close(wrapped(model, ONE), 2 * ONE)
    assert get(model.calls) == 1


@across()
def test_traceback_shows_the_users_frames_and_not_ours(wrap):
    def broken(m, x):
        raise KeyError("mine")

    with pytest.raises(KeyError) as caught:
        wrap(broken)(Gain(), ONE)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert frames[-1].name == "broken"
    ours = [f for f in frames if any(Path(f.filename).is_relative_to(path) for path in OURS)]
    assert len(ours) <= 1  # Python 3.10 cannot drop the frame that raises again


def test_eight_threads_share_a_function_and_a_model():
    f, model, start = compat.jit(lambda m, own, x: own(m(x))), Gain(3.0), threading.Barrier(8)

    def work(number):
        own = Meter(float(number))
        start.wait(timeout=60)
        with using(list(MODES)[number % 3]):
            for _ in range(25):
                close(f(model, own, ONE), 3 * number * ONE)
                close(compat.cond(True, call, call, model, ONE), 3 * ONE)
        return int(get(own.calls))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [25] * 8


@pytest.fixture
def collect():
    """Collects garbage, and quickly, since it passes over what was there before the test."""
    gc.freeze()
    yield gc.collect
    gc.unfreeze()


@across()
def test_deleted_model_and_its_arrays_are_freed(wrap, collect):
    wrapped, model = wrap(lambda m, x: m(x)), Meter()
    for _ in range(2):
        wrapped(model, ONE)
    references = [weakref.ref(item) for item in (model, get(model.w), get(model.calls))]
    del model
    collect()
    assert [reference() for reference in references] == [None] * 3


# Not `pmap`: the newer `jax.pmap` itself keeps its function alive.
@across("jit", "scan", "cond", "fori_loop", "shard_map")
def test_captured_model_is_freed_with_its_function(wrap, collect):
    def run():
        model = Gain(np.ones(3, np.float32))
        wrap(lambda _, x: model(x).sum())(Box(), ONE)
        return weakref.ref(model), weakref.ref(get(model.w))

    references = run()
    collect()
    collect()  # the first pass only releases the caches that are keyed on the function
    assert [reference() for reference in references] == [None, None]


@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
def test_superseded_trace_releases_its_arrays(collect, mode):
    model = Gain(np.ones(3, np.float32))
    f, old = compat.jit(lambda x: model(x)), weakref.ref(get(model.w))
    f(ONE)
    put(model.w, jnp.zeros(3))
    f(ONE)
    collect()
    assert old() is None


# Not `shard_map`: JAX cannot pickle the devices of a mesh.
@across("jit", "remat", "vmap", "pmap", "scan", "scan_carry", "grad", "custom_vjp", "checkify")
def test_used_function_survives_cloudpickle(wrap):
    wrapped, model = wrap(lambda m, x: m(x)), Meter()
    wrapped(model, ONE)
    close(cloudpickle.loads(cloudpickle.dumps(wrapped))(model, ONE), 2 * ONE)
    assert get(model.calls) == 2


def test_pickled_function_keeps_its_options_and_its_module(mode):
    f = compat.jit(lambda m, k: m(len(k)), static_argnames="k", graph=False)
    f, bound = cloudpickle.loads(cloudpickle.dumps((f, compat.jit_partial(call, Gain(3.0)))))
    close(f(Gain(), "abc"), 6.0)
    close(bound(ONE), 3 * ONE)
    with pytest.raises(compat.AliasError):
        f(Tied(), "abc")


def chain(length):
    """Built from the top, since some Flax releases recurse into whatever is assigned."""
    model = end = Box()
    for _ in range(length):
        end.inner = Box()
        end = end.inner
    end.inner = Meter()
    return model, end.inner


def call_innermost(m, x):
    while isinstance(m, Box):
        m = m.inner
    return m(x)


@across("jit", "scan_carry", "grad", *PER_DEVICE)
def test_chain_of_2000_modules(wrap):
    (model, end), wrapped = chain(2000), wrap(call_innermost)
    for _ in range(2):
        close(wrapped(model, ONE), 2 * ONE)
    assert get(end.calls) == 2


def test_cycle_is_kept_in_graph_mode_and_an_alias_in_tree_mode():
    model, f = Meter(), compat.jit(lambda m: m.again.again(ONE))
    model.again = model
    f(model)
    assert get(model.calls) == 1 and model.again is model
    with using("tree"), refused(model, error=compat.AliasError, match="again"):
        f(model)


def test_error_message_has_no_array_dump(narrow_mode):
    def replace(model):
        model.w = nnx.Param(jnp.full(500, 7.25))

    with pytest.raises(compat.StructureError, match=r"model\.w") as caught:
        compat.jit(replace)(Gain(np.full(500, 7.25)))
    assert "7.25" not in str(caught.value)


@across()
def test_jax_finds_no_leaked_tracer(wrap):
    with jax.checking_leaks():
        agrees_with_eager(wrap, call, Meter)
        agrees_with_eager(wrap, call, Gain)  # which writes nothing


def test_jax_finds_no_leak_in_a_nested_call_that_donates():
    def outer(m, x):
        return compat.jit(lambda m: m(x), donate_argnums=0)(m)

    with jax.checking_leaks():
        agrees_with_eager(compat.jit, outer, Meter)
