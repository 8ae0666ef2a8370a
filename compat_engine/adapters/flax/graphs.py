"""Flax's own `flatten` and `merge`, with its `GraphDef` and its `State`.

The originals come from Flax's submodules, because `compat run` replaces names on `flax.nnx`.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args, get_origin

import flax.core
import flax.errors
import flax.nnx

from compat_engine.adapters.flax.modules import Node
from compat_engine.adapters.flax.variables import (
    nnx,
)

graphlib: Any = importlib.import_module(nnx.graph.register_graph_node_type.__module__)
_statelib: Any = importlib.import_module("flax.nnx.statelib")

State: Any = _statelib.State
AnyState = flax.nnx.State[Any, Any]
GRAPH_DEFS: tuple[type, ...] = tuple(
    get_origin(member) or member for member in get_args(nnx.GraphDef) or [nnx.GraphDef]
)
"""`GraphDef` is a class, or in some releases a union of generic classes."""
FIELD_WITH_CHILDREN = {nnx.State: "_mapping", flax.core.FrozenDict: "_dict"}
"""The pytree nodes whose children are the values of a dict, each with its name."""


FLATTEN_OPTIONS = frozenset(inspect.signature(graphlib.flatten).parameters)
FlatState: Any = _statelib.FlatState if "with_paths" in FLATTEN_OPTIONS else None
"""What `flatten` gives, on the releases whose `unflatten` takes a list."""
_MERGE_OPTIONS = frozenset(inspect.signature(graphlib.merge).parameters)
MERGE_KEEPS_ARRAYS = "recreate_variables" in _MERGE_OPTIONS

_AS_GRAPH = {"graph": True} if "graph" in FLATTEN_OPTIONS else {}
flatten: Callable[..., tuple[Any, Any]] = functools.partial(graphlib.flatten, **_AS_GRAPH)
merge, unflatten = graphlib.merge, graphlib.unflatten


def is_graphdef(value: object) -> bool:
    """Whether the value can be the first argument of `merge`."""
    return type(value).__module__ in (graphlib.__name__, _statelib.__name__) and not isinstance(
        value, State
    )


def leaf_paths(nodedef: Any, path: tuple[object, ...] = ()) -> Iterator[tuple[object, ...]]:
    """Where the leaves go, on the releases whose `merge` takes no list."""
    for attribute in getattr(nodedef, "attributes", ()):
        if hasattr(nodedef, "subgraphs"):  # then `attributes` holds only the keys
            key, child = attribute, nodedef.subgraphs.get(attribute, nodedef.leaves.get(attribute))
        else:
            key, child = attribute.key, attribute.value
        if isinstance(child, graphlib.VariableDef):
            yield (*path, key)
        elif isinstance(child, graphlib.NodeDef) and type(attribute).__name__ != "StaticAttribute":
            yield from leaf_paths(child, (*path, key))


def state_items(state: Mapping[object, object]) -> Any:
    """A `State`'s own `items` wraps every level anew, which is slow."""
    return (state.raw_mapping if isinstance(state, State) else state).items()


def unsupported_reason(cls: type) -> str | None:
    """Why instances of a class that Flax treats as state cannot cross a transform."""
    if cls.__name__ == "HijaxVariable" and cls.__module__.startswith("flax."):
        return "hijax Variables are not supported. Create it with `hijax=False`"
    if cls in graphlib.GRAPH_REGISTRY and not issubclass(cls, Node):
        return "custom graph node types are not supported. Make it an `nnx.Module` or a pytree"
    return None
