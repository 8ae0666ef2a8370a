"""The fast path: a repeated call neither plans nor traces, and no change gets past its check."""

import functools

import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from plans.structures import CHANGES, model
from support import Box, X, close, get

import compat
from compat_engine.objects import walk
from compat_engine.objects.layout import ARGUMENT
from compat_engine.plan.planner import Planner

pytestmark = pytest.mark.usefixtures("halves")


@pytest.fixture
def walks(monkeypatch):
    """One item for each walk that a planner falls back to."""
    seen, original = [], Planner._learn
    monkeypatch.setattr(Planner, "_learn", lambda *args: seen.append(1) or original(*args))
    return seen


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_misses_the_plan(change, walks):
    planner, m = Planner(["m"], [ARGUMENT]), model()
    before = planner.flatten([m]).layout
    assert planner.flatten([m]).layout is before
    change(m)
    after = planner.flatten([m])
    assert after.layout != before

    # Both structures are now planned, for any objects.
    twin = model()
    assert planner.flatten([twin]).layout is before
    change(twin)
    planned = planner.flatten([twin])
    assert planned.layout is after.layout
    assert len(walks) == 2
    assert list(map(id, planned.objects)) == list(map(id, walk.walk([twin], ["m"]).objects))


def test_untying_misses_the_plan():
    planner, m = Planner(["m"], [ARGUMENT]), model()
    m.first.w = m.second.w
    tied = planner.flatten([m]).layout
    assert planner.flatten([model()]).layout != tied


def test_repeated_train_steps_neither_plan_nor_trace(mode, walks):
    traces = []

    @functools.partial(compat.jit, donate_argnums=(0, 1))
    def step(model, optimizer, x):
        traces.append(1)
        optimizer.update(model, compat.grad(lambda m: m(x).sum(), wrt=nnx.Param)(model))

    def fresh():
        model = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        return model, compat.Optimizer(model, tx, wrt=nnx.Param), jnp.ones((2, 3))

    tx = optax.adam(0.1)
    arguments = fresh()
    step(*arguments)
    walks.clear()
    for given in (arguments, arguments, fresh()):
        step(*given)
    assert (walks, traces) == ([], [1])


def test_more_structures_than_plans_are_still_right(mode):
    f = compat.jit(lambda m: get(m.w) * len(m.sizes))
    for _ in range(2):
        for size in range(Planner.SHAPES + 2):
            close(f(Box(w=nnx.Param(X), sizes=[0] * size)), X * size)
