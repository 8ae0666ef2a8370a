import functools

import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Meter, Tied, X, close, get, put, refused

import compat
from compat._core.modes.choice import Flags

pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture(params=["jit_partial", "cached_partial"])
def bind(request):
    if request.param == "jit_partial":
        return compat.jit_partial
    return lambda f, *args, **flags: compat.cached_partial(compat.jit(f), *args, **flags)


def test_writes_reach_the_bound_model_with_one_trace(bind):
    model, traces = Meter(), []
    f = bind(lambda m, x: traces.append(1) or m(x), model)
    for count in (1, 2, 3):
        close(f(X), 2 * X)
        assert get(model.calls) == count
    assert len(traces) == 1


def test_never_stale(bind):
    model = Box(layer=Meter(), shift=0)
    f = bind(lambda m, x: m.layer(x) + m.shift, model)
    f(X)
    put(model.layer.w, jnp.asarray(3.0))
    close(f(X), 3 * X)
    model.shift = 1
    close(f(x=X), 3 * X + 1)
    model.layer = Meter(5.0)
    close(f(X), 5 * X + 1)
    assert get(model.layer.calls) == 1


def test_tree_mode_keyword_refuses_sharing_at_once(bind):
    with pytest.raises(compat.AliasError):
        bind(lambda m: m(1.0), Tied(), graph=False)


def test_partial_is_lifted_by_an_outer_transform(bind):
    model = Meter()
    close(compat.grad(bind(lambda m, x: m(x), model))(1.0), 2.0)
    assert get(model.calls) == 1


def test_jit_partial_takes_options_and_has_stages():
    model = Meter()
    f = compat.jit_partial(lambda m, name, x: m(x) * len(name), model, static_argnums=1)
    close(f("abc", X), 6 * X)
    close(f.lower("ab", X).compile()(X), 4 * X)
    assert get(model.calls) == 2


@pytest.mark.parametrize("wrap", [lambda f: f, compat.split_rngs(splits=1), functools.partial])
def test_the_keywords_of_cached_partial_set_the_mode(wrap):
    step = wrap(compat.jit(lambda m: m(1.0)))
    assert compat.cached_partial(step, Tied(3.0), graph=True)() == 9
    edit = wrap(compat.jit(lambda m: setattr(m, "seen", True)))
    compat.cached_partial(edit, model := Box(), graph=True, graph_updates=True)()
    assert model.seen
    with refused(error=compat.StructureError):
        compat.cached_partial(edit, Box(), graph=True, graph_updates=False)()


@pytest.mark.skipif(not hasattr(nnx, "cached_partial"), reason="this Flax lacks it")
def test_flaxs_cached_partial_takes_our_jit():
    def flaxs(f, model):
        with Flags(True).mode().backend.flax_switches():
            return nnx.cached_partial(compat.jit(f, graph=True, graph_updates=True), model)

    model = Meter(3.0)
    step = flaxs(Meter.__call__, model)
    close([step(X), step(X)], [3 * X] * 2)
    assert get(model.calls) == 2
    with refused(model, error=compat.StructureError, match="compat.cached_partial"):
        flaxs(lambda m: setattr(m, "seen", m(1.0)), model)()
