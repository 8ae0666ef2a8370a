"""How Flax's objects look in a pickle."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from compat_engine.adapters.flax.graphs import GRAPH_DEFS
from compat_engine.adapters.flax.modules import ModuleState
from compat_engine.adapters.flax.variables import (
    VALUE_FIELD,
    VARIABLE_NAMESPACE,
    Variable,
    nnx,
    state_leaf,
)

PICKLED_STATE = "flax.nnx.statelib", "State"
PICKLED_LEAF = "flax.nnx.variablelib", "VariableState"
PICKLED_GRAPH_MODULE = "flax.nnx.graph"
"""Where Flax 0.10 has the parts of a `GraphDef`."""


def leaf_from_pickle(fields: Mapping[str, Any], revive: Callable[[object], object]) -> object:
    """A leaf for a `State`, from the attributes of a `VariableState` of Flax 0.10."""
    rest = dict(fields)
    cls, value = rest.pop("type"), revive(rest.pop("value"))
    items = rest.pop("_var_metadata", {}) | rest
    # Flax 0.10.2 has these entries in every Variable.
    items = {k: v for k, v in items.items() if not (k.endswith("_hooks") and v == ())}
    return state_leaf(cls.from_metadata(value, {**Variable(0.0).get_metadata(), **items}))


def classes_with_outdated_pickles() -> set[type]:
    """The classes whose instances, as this Flax pickles them, the newest cannot load or use."""
    if VALUE_FIELD != "raw_value":
        return set()
    graph_defs: tuple[type[object], ...] = () if hasattr(nnx, "Pytree") else GRAPH_DEFS
    subclasses = chain.from_iterable(base.__subclasses__() for base in graph_defs)
    leaf = VARIABLE_NAMESPACE.get("VariableState", Variable)
    return {Variable, leaf, ModuleState, *graph_defs, *subclasses}
