"""The fast path: a repeated call neither plans nor traces, and no change gets past its check."""

import collections
import dataclasses
import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from support import Box, Gain, Tally, X, close, data, get, put, set_metadata

import compat
from tree_mode import plan, walk
from tree_mode.layout import ARGUMENT


@dataclasses.dataclass
class Config:
    sizes: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    scale: float


@struct.dataclass
class Scaled:
    values: jax.Array
    scale: float = struct.field(pytree_node=False)


class Word(str, enum.Enum):
    RELU = "relu"


def model():
    return Box(
        first=Gain(1.0),
        second=Gain(2.0),
        layers=data([Gain(3.0), Gain(4.0)]),
        table=data({"a": nnx.Param(X), "b": X}),
        noted=Tally(jnp.ones(2), rate=1, unit="relu", tags=["x"]),
        pair=Tally((X, {"k": X})),
        scaled=data(Scaled(X, 2)),
        number=2,
        zero=0.0,
        word="relu",
        shape=(1, 2),
        words=("relu",),
        sizes=[1, 2],
        other_sizes=[1, 2],
        by_number={1: "a"},
        ordered=collections.OrderedDict(a=1, b=2),
        names={"a"},
        config=Config([1]),
        frozen=Frozen(1),
        function=jnp.sin,
        dropout=nnx.Dropout(0.5),
    )


def assign(name, value):
    return lambda m: setattr(m, name, value)


CHANGES = {
    "eval": lambda m: m.eval(),
    "other class": assign("first", Box(w=nnx.Param(X))),
    "other Variable class": lambda m: setattr(m.first, "w", Tally(X)),
    "tied Variable": lambda m: setattr(m.first, "w", m.second.w),
    "tied module": lambda m: m.layers.__setitem__(0, m.first),
    "tied list": lambda m: setattr(m, "other_sizes", m.sizes),
    "new attribute": assign("extra", 1),
    "deleted attribute": lambda m: delattr(m, "number"),
    "renamed attribute": lambda m: vars(m.first).update(v=vars(m.first).pop("w")),
    "int to float": assign("number", 2.0),
    "sign of zero": assign("zero", -0.0),
    "str to enum": assign("word", Word.RELU),
    "type in a tuple": assign("shape", (1, 2.0)),
    "enum in a tuple": assign("words", (Word.RELU,)),
    "enum in metadata": lambda m: set_metadata(m.noted, unit=Word.RELU),
    "tuple to list": assign("shape", [1, 2]),
    "static to array": assign("number", data(jnp.array(2))),
    "array to text": lambda m: m.table.update(b="text"),
    "array to number": lambda m: vars(m).update(zero=np.zeros(())),
    "appended": lambda m: m.sizes.append(3),
    "item moved between lists": lambda m: m.other_sizes.insert(0, m.sizes.pop()),
    "item type": lambda m: m.sizes.__setitem__(0, True),
    "key type": assign("by_number", {True: "a"}),
    "dict order": lambda m: m.table.update(a=m.table.pop("a")),
    "OrderedDict order": lambda m: m.ordered.move_to_end("a"),
    "set": lambda m: m.names.add("b"),
    "inside a dataclass": lambda m: m.config.sizes.append(2),
    "type in a frozen dataclass": assign("frozen", Frozen(1.0)),
    "function": assign("function", jnp.cos),
    "new metadata": lambda m: set_metadata(m.first.w, note="x"),
    "metadata type": lambda m: set_metadata(m.noted, rate=1.0),
    "metadata in place": lambda m: m.noted.tags.append("y"),
    "value to container": lambda m: put(m.first.w, (X, X)),
    "value to None": lambda m: put(m.first.w, None),
    "inside a value": lambda m: put(m.pair, (X, {"j": X})),
    "static field of a pytree": assign("scaled", data(Scaled(X, 2.0))),
}


@pytest.fixture
def walks(monkeypatch):
    """One item for each walk that a planner falls back to."""
    seen, original = [], plan.Planner._learn
    monkeypatch.setattr(plan.Planner, "_learn", lambda *args: seen.append(1) or original(*args))
    return seen


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_misses_the_plan(change, walks):
    planner, m = plan.Planner(["m"], [ARGUMENT]), model()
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
    planner, m = plan.Planner(["m"], [ARGUMENT]), model()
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
        for size in range(plan.Planner.SHAPES + 2):
            close(f(Box(w=nnx.Param(X), sizes=[0] * size)), X * size)
