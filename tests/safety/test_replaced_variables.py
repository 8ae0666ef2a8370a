"""A Variable may give way to a new one of the same class, metadata and type."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from safety.crossings import LOOPS, NARROW, ONE, across, agrees_with_eager
from support import Box, Meter, Tally, close, get, refused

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
    with refused(model, error=compat.CompatError, match="m.calls"):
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
