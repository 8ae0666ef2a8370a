"""Ordinary JAX and NNX idioms that the guards must let through, with the right values."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from safety.crossings import in_modes, pmap, shard_map
from support import Box, Gain, Meter, Tally, X, close, data, get, put, refused

import compat


def count_up(carry):
    carry["n"] += 1
    return carry


LOOPS = {
    "while": lambda init: compat.while_loop(lambda c: c["n"] < 3, count_up, init),
    "fori": lambda init: compat.fori_loop(0, 3, lambda _, c: dict(count_up(c)), init),
    "scan": compat.scan(count_up, in_axes=compat.Carry, out_axes=compat.Carry, length=3),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_plain_carry_is_handed_over_by_value(mode, loop):
    init = {"n": 0, "meter": Meter()}
    assert jax.jit(lambda: loop(init)["n"])() == 3
    final = loop(init)
    assert (init["n"], final["n"]) == (0, 3)
    assert final["meter"] is init["meter"]


@pytest.mark.parametrize("transform", [compat.vmap, compat.scan(in_axes=0, out_axes=0)])
def test_sliced_batch_is_left_alone(mode, transform):
    def double(row):
        row["x"] = row["x"] * 2
        return row.pop("y") + row["x"]

    batch = {"x": X, "y": X}
    close(transform(double)(batch), 3 * X)
    assert batch["x"] is X and batch["y"] is X


WRAPPERS = {
    "jit": compat.jit,
    "remat": compat.remat,
    "grad": lambda f: lambda m: compat.value_and_grad(f, wrt=nnx.Param)(m)[0],
    "cond": lambda f: lambda m: compat.cond(True, f, f, m),
    "pmap": lambda f: lambda m: pmap(lambda m, _: f(m))(m, None),
    "shard_map": shard_map,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_closure_may_name_the_owner_of_a_written_argument(wrap, mode):
    layers = Box(items=data([Meter(), Meter()]))
    close(wrap(lambda layer: layer(3.0) / len(layers.items))(layers.items[0]), 3.0)
    assert get(layers.items[0].calls) == 1
    with refused(layers, error=compat.CaptureError):
        wrap(lambda layer: layer(3.0) + get(layers.items[0].calls))(layers.items[0])


def test_unused_stored_closure_is_harmless(mode):
    teacher = Gain(3.0)
    student = Box(init=lambda: get(teacher.w), inner=Meter())
    initialiser = student.init
    close(compat.jit(lambda s, t: t(s.inner(1.0)))(student, teacher), 6.0)
    assert student.init is initialiser
    with refused(student, teacher, error=compat.CaptureError):
        compat.jit(lambda s, t: s.init())(student, teacher)


def halve(state):
    return jax.tree.map(lambda w: w / 2, state)


def weight(state):
    return jax.tree.leaves(state)[0]


def test_branches_choose_between_states(mode):
    old, new = compat.state(Gain(1.0)), compat.state(Gain(2.0))
    close(weight(compat.cond(False, lambda: new, lambda: old)), 1.0)
    close(weight(compat.cond(True, lambda a, b: a, lambda a, b: b, new, old)), 2.0)


def test_loops_hand_states_on_by_value(mode):
    first, second = compat.state(Gain(8.0)), compat.state(Gain(0.0))
    now, before = compat.fori_loop(0, 2, lambda _, c: (halve(c[0]), c[0]), (first, second))
    assert [weight(s) for s in (now, before, first, second)] == [2, 4, 8, 0]
    _, trajectory = compat.scan(lambda state, _: (halve(state), state))(first, X)
    close(weight(trajectory), [8.0, 4.0, 2.0])


def test_eval_shape_of_a_captured_model(mode):
    model = Gain(X)
    assert isinstance(get(compat.eval_shape(lambda: model).w), jax.ShapeDtypeStruct)
    close(get(model.w), X)


def test_branch_follows_a_rebound_number(mode):
    def scale(x):
        return x * factor

    for factor in (1.0, 5.0):
        close(compat.cond(True, scale, scale, X), X * factor)


@in_modes(["legacy"])  # it changes the structure
def test_scan_fills_a_placeholder_with_stacked_state():
    def init_cache(layer):
        layer.cache = Tally(get(layer.w) * 2)

    stack = Box(w=nnx.Param(jnp.asarray(X)), cache=data(None))
    compat.scan(init_cache, in_axes=0, out_axes=0)(stack)
    close(get(stack.cache), 2 * X)


def test_dataclass_without_equality_keeps_its_identity(mode):
    @dataclasses.dataclass(eq=False)
    class Kind:
        size: int

    small, twin = Kind(1), Kind(1)
    f = compat.jit(lambda m: m.kind.size * (10 if m.kind == small else 1))
    assert (f(Box(kind=small)), f(Box(kind=twin))) == (10, 1)
    small.size = 2
    assert f(Box(kind=small)) == 20


@pytest.mark.parametrize(
    "call",
    [
        lambda f, m: compat.jit(f, donate_argnums=0)(m),
        lambda f, m: compat.cond(True, f, f, m),
        # Not `pmap`, which still runs it three times here.
        lambda f, m: shard_map(f)(m),
        lambda f, m: compat.scan(f, in_axes=None, out_axes=0, length=1)(m),
    ],
)
def test_function_runs_once_when_jit_is_disabled(call, mode):
    meter, runs = Meter(), []
    with jax.disable_jit():
        call(lambda m: runs.append(1) or put(m.calls, get(m.calls) + 1), meter)
    assert (runs, get(meter.calls)) == ([1], 1)


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), compat.vmap])
def test_no_tracer_outlives_its_trace(wrap, mode):
    model = Gain(jnp.asarray(X))
    with jax.checking_leaks():
        close(jnp.sum(wrap(lambda m: m(2.0).sum())(model)), 2 * X.sum())


def test_stored_closure_is_refused_after_a_clone_was_accepted(mode):
    model = Box(inner=Gain(3.0))
    model.run = run = lambda x: model.inner(x)
    f = compat.jit(lambda m: m.run(1.0))
    close(f(compat.clone(model)), 3.0)  # the clone's function still reads the original
    with refused(model, error=compat.CaptureError):
        f(model)
    assert compat.jit(compat.clone)(model).run is run


@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
def test_captures_in_tables_classes_and_growing_lists(mode):
    first, second, late = Gain(1.0), Gain(1.0), []
    table, holder = {"f": lambda x: first(x)}, type("Holder", (), {"model": second})()
    f = compat.jit(lambda x: table["f"](x) * holder.model(x) + sum(m(x) for m in late))
    close(f(1.0), 1.0)
    put(first.w, jnp.array(2.0))
    close(f(1.0), 2.0)
    put(second.w, jnp.array(3.0))
    close(f(1.0), 6.0)
    late.append(Gain(4.0))
    close(f(1.0), 10.0)


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="this Flax has no `ref=True`")
def test_remat_writes_a_ref_once(mode):
    def scale_by_count(x, count):
        count[...] += 1
        return (x * count[...]).sum() ** 2

    count = Tally(jnp.array(1.0), ref=True)
    got = compat.grad(compat.remat(scale_by_count))(jnp.asarray(X), count)
    close(got, jax.grad(lambda x: (x * 2).sum() ** 2)(X))
    close(count[...], 2.0)
