"""A model with every kind of part, and every way to change it."""

import collections
import contextlib
import dataclasses
import enum
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from support import Box, Gain, Tally, X, data, put

import compat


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


class Meddler:
    """Equal to any other, and runs an action when it is compared."""

    on_comparison = staticmethod(lambda: None)

    def __eq__(self, other):
        Meddler.on_comparison()
        return type(other) is Meddler

    def __hash__(self):
        return 0

    @staticmethod
    @contextlib.contextmanager
    def armed(action, after=0):
        """The action runs once, `after` so many comparisons. The list tells whether it has."""
        countdown, calls = itertools.count(after, -1), []

        def on_comparison():
            if next(countdown) == 0:
                calls.append(action)
                action()

        with mock.patch.object(Meddler, "on_comparison", on_comparison):
            yield calls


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
    "enum in metadata": lambda m: compat.set_metadata(m.noted, unit=Word.RELU),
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
    "new metadata": lambda m: compat.set_metadata(m.first.w, note="x"),
    "metadata type": lambda m: compat.set_metadata(m.noted, rate=1.0),
    "metadata in place": lambda m: m.noted.tags.append("y"),
    "value to container": lambda m: put(m.first.w, (X, X)),
    "value to None": lambda m: put(m.first.w, None),
    "inside a value": lambda m: put(m.pair, (X, {"j": X})),
    "static field of a pytree": assign("scaled", data(Scaled(X, 2.0))),
}
