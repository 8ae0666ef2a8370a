"""Random objects as recipes, which can be built twice, and random edits to what was built."""

import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx
from hypothesis import strategies as st
from plans.structures import Config, Meddler, Scaled, Word
from support import Box, Tally

import compat
from compat_engine.adapters.flax import VALUE_FIELD

Pair = collections.namedtuple("Pair", "first second")
ARRAY = jnp.ones(2)

VALUES = {
    **{repr(x): lambda x=x: x for x in (None, 0, 1, True, 1.0, 0.0, -0.0, "relu", b"relu")},
    "enum": lambda: Word.RELU,
    "large int": lambda: int("1" * 30),  # equal, and never the same object
    "tuple of int": lambda: (1, ("".join("ab"),)),
    "tuple of float": lambda: (1.0, ("".join("ab"),)),
    "meddler": Meddler,
}
OTHERS = {
    "array": lambda: ARRAY.copy(),
    "numpy": lambda: np.ones(2),
    "config": lambda: Config([1, Meddler()]),
    "set": lambda: {1, Meddler()},
}
HOLDERS = {
    "list": list,
    "tuple": tuple,
    "pair": lambda items: Pair(items[0], items[-1]),
    "pytree": lambda items: Scaled(items, Meddler()),
    "param": lambda items: nnx.Param(ARRAY.copy()),
}
MAPPINGS = {
    "dict": dict,
    "ordered": collections.OrderedDict,
    "default": lambda items: collections.defaultdict(list, items),
}

values = st.sampled_from(list(VALUES))
recipes = st.recursive(
    values | st.sampled_from(list(OTHERS)) | st.integers(0, 9),  # a number is an earlier object
    lambda inner: st.one_of(
        st.tuples(st.sampled_from([*HOLDERS, "module"]), st.lists(inner, min_size=1, max_size=3)),
        st.tuples(st.sampled_from(list(MAPPINGS)), st.lists(inner, max_size=3), values),
        st.tuples(st.just("variable"), st.lists(inner, min_size=1, max_size=1), values),
    ),
    max_leaves=12,
)
models = st.tuples(st.just("module"), st.lists(recipes, min_size=2, max_size=4))


def hold(variable, value):
    """Flax's own setters refuse or copy some values."""
    object.__setattr__(variable, VALUE_FIELD, value)


def build(recipe, made):
    """Adds each container, module and Variable to `made`."""
    if isinstance(recipe, int):
        return made[recipe % len(made)] if made else None
    if isinstance(recipe, str):
        return (VALUES | OTHERS)[recipe]()
    kind, parts, *value = recipe
    items = [build(part, made) for part in parts]
    if kind == "module":
        vars(obj := Box()).update(zip("abcd", items, strict=False))
    elif kind == "variable":
        hold(obj := Tally(ARRAY, note=build(*value, made)), items[0])
    elif kind in MAPPINGS:
        keys = [build(*value, made)] if len(items) == 1 else "abc"
        obj = MAPPINGS[kind](zip(keys, items, strict=False))
    else:
        obj = HOLDERS[kind](items)
    made.append(obj)
    return obj


LOOKALIKES = {"0": 0.0, "1": True, "True": 1, "0.0": -0.0, "'relu'": Word.RELU}
"""Equal values that a trace can tell apart."""


def _put_lookalike(obj):
    items = vars(obj) if isinstance(obj, Box) else obj
    if isinstance(items, (list, dict)):
        for key in range(len(items)) if isinstance(items, list) else list(items):
            if type(value := items[key]) in (int, bool, float, str):
                items[key] = LOOKALIKES.get(repr(value), value)


@dataclasses.dataclass
class Edit:
    where: int
    how: str
    recipe: object

    def __call__(self, made):
        obj, new = made[self.where % len(made)], build(self.recipe, list(made))
        if self.how == "lookalike":
            _put_lookalike(obj)
        elif isinstance(obj, nnx.Variable):
            if self.how == "replace":
                hold(obj, new)
            elif isinstance(self.recipe, str):
                compat.set_metadata(obj, note=new)
        elif isinstance(obj, list):
            rest = {"replace": [*obj[:-1], new], "add": [*obj, new], "rotate": obj[1:] + obj[:1]}
            obj[:] = rest.get(self.how, [])
        elif isinstance(obj, (dict, Box)):
            items = obj if isinstance(obj, dict) else vars(obj)
            keys = [key for key in items if not str(key).startswith("_")]
            if self.how == "add" or not keys:
                items["new"] = new
            elif self.how == "replace":
                items[keys[-1]] = new
            elif self.how == "rotate":
                items[keys[0]] = items.pop(keys[0])
            else:
                for key in keys:
                    del items[key]


ways = st.sampled_from(["replace", "lookalike", "add", "rotate", "empty"])
edits = st.builds(Edit, st.integers(0, 20), ways, recipes)
