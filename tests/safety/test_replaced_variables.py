"""A Variable may give way to a new one of the same class, metadata and type."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from safety.crossings import LOOPS, NARROW, ONE, across, agrees_with_eager, error_for_an_edit
from support import Box, Meter, Tally, close, get, put, refused

import compat


def count_anew(m, x):
    m.calls = Tally(get(m.calls) + 1)
    return x * get(m.w)


def check_replacement(wrap):
    agrees_with_eager(wrap, count_anew, Meter, calls=2)
    model = Meter()
    old = model.calls
    wrap(count_anew)(model, ONE)
    assert (get(old), get(model.calls)) == (0, 1)


@across(modes=("legacy",))
def test_the_holder_gets_a_new_variable_and_the_old_one_keeps_its_value(wrap):
    check_replacement(wrap)


@across(*LOOPS, modes=NARROW)
def test_a_loop_keeps_the_replacement_in_every_mode(wrap):
    check_replacement(wrap)


@across(without=LOOPS, modes=NARROW)
def test_elsewhere_the_narrow_modes_ask_for_a_write(wrap):
    model = Meter()
    with refused(model, error=compat.StructureError, match="calls` was replaced"):
        wrap(count_anew)(model, ONE)


def anew(m):
    m.calls = Tally(get(m.calls) + 1)
    return m


def renew(m):
    anew(m)


WHOLE = {"in_axes": compat.Carry, "out_axes": compat.Carry}
# Each runs `anew` on the model `n` times, which is 0 or 1.
PERHAPS = {
    "cond": lambda n, m: compat.cond(n > 0, renew, lambda m: None, m),
    "switch": lambda n, m: compat.switch(9 * n - 3, [lambda m: None, renew], m),
    "fori_loop": lambda n, m: compat.fori_loop(0, n, lambda _, m: anew(m), m),
    "while_loop": lambda n, m: compat.while_loop(lambda m: get(m.calls) < n, anew, m),
    "scan": lambda n, m: compat.scan(anew, length=n, **WHOLE)(m),
}


@pytest.mark.parametrize("runs", [0, 1])
@pytest.mark.parametrize("name", PERHAPS)
def test_only_code_that_ran_replaces_a_variable(name, runs):
    model = Meter()
    old = model.calls
    PERHAPS[name](runs, model)
    assert (model.calls is not old, get(model.calls), get(old)) == (runs, runs, 0)


@pytest.mark.parametrize("name", sorted(set(PERHAPS) - {"scan"}))
def test_a_replacement_is_refused_where_a_traced_value_decides_it(name):
    model = Meter()
    with refused(model, error=compat.ControlFlowError, match=r"(?s)m\.calls.*Write its value"):
        compat.jit(lambda n, m: PERHAPS[name](n, m) and None)(0, model)


def test_under_jit_a_certain_replacement_or_a_write_works():
    def write(m):
        put(m.calls, get(m.calls) + 1)

    def f(flag, m):
        compat.cond(flag, renew, renew, m)
        compat.fori_loop(0, 2, lambda _, m: anew(m), m)
        compat.cond(flag, write, lambda m: None, m)

    compat.jit(f)(True, model := Meter())
    assert get(model.calls) == 4


OUTSIDE = Tally(jnp.array(7))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.BatchStat(jnp.array(1)),
        lambda: Tally(jnp.array(1), note="new"),
        lambda: Tally(jnp.array(1.5)),
        lambda: Tally(jnp.array([1])),
        lambda: OUTSIDE,
    ],
)
def test_a_loop_refuses_any_other_replacement(make, mode):
    def step(_, m):
        m.calls = make()
        return m

    model = Meter()
    error = compat.CaptureError if make() is OUTSIDE else error_for_an_edit(mode)
    with refused(model, error=error, match="m.calls"):
        compat.fori_loop(0, 2, step, model)


def test_a_shared_variable_is_replaced_in_one_place_only():
    model = Meter()
    model.also = model.calls
    compat.jit(count_anew)(model, ONE)
    assert (get(model.also), get(model.calls)) == (0, 1)


class LinenNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False, momentum=0.5)(x)


@across("jit", "grad", "scan", "scan_carry", "fori_loop", "while_loop", "cond")
def test_the_linen_bridge_keeps_its_statistics(wrap):
    rows = jnp.arange(6.0).reshape(2, 3)

    def bridged():
        return Box(net=nnx.bridge.ToNNX(LinenNorm(), rngs=nnx.Rngs(0)).lazy_init(rows))

    def f(m, x):
        return m.net(rows * x, mutable=["batch_stats"])[0, 0]

    model, twin, wrapped = bridged(), bridged(), wrap(f)
    for _ in range(2):
        close(wrapped(model, ONE), f(twin, ONE))
    for pair in zip(
        *(jax.tree.leaves(nnx.state(m, nnx.BatchStat)) for m in (model, twin)), strict=True
    ):
        close(*pair)


def test_the_linen_bridge_works_in_one_branch_under_jit(mode):
    rows = jnp.arange(6.0).reshape(2, 3)
    model, twin = (nnx.bridge.ToNNX(LinenNorm(), rngs=nnx.Rngs(0)).lazy_init(rows) for _ in "ab")

    def observe(m):
        m(rows, mutable=["batch_stats"])

    step = compat.jit(lambda flag, m: compat.cond(flag, observe, lambda m: None, m))
    step(True, model), step(False, model), observe(twin)
    jax.tree.map(close, *(jax.tree.leaves(nnx.state(m, nnx.BatchStat)) for m in (model, twin)))
