"""Flax's `flatten` and `merge` with one behaviour on every release. Features are detected.

The originals come from Flax's submodules, because `compat run` replaces names on `flax.nnx`.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from compat_engine.adapters import flax as flax_adapter
from compat_engine.adapters.flax import Variable, graphlib, nnx
from compat_engine.errors import UnsupportedError
from compat_engine.objects.paths import Path
from compat_engine.objects.rebuild import rebuild_around
from compat_engine.objects.walk import walk

Pairs = Sequence[tuple[Path, Any]]

_statelib: Any = importlib.import_module("flax.nnx.statelib")
_flatten, _merge = graphlib.flatten, graphlib.merge

State: Any = _statelib.State
Module: Any = nnx.Module
to_predicate: Callable[[Any], Callable[[Path, Any], Any]] = nnx.filterlib.to_predicate


_FLATTEN_OPTIONS = frozenset(inspect.signature(_flatten).parameters)
_AS_GRAPH = {"graph": True} if "graph" in _FLATTEN_OPTIONS else {}
_HAS_FLAT_STATE = "with_paths" in _FLATTEN_OPTIONS
_MERGE_OPTIONS = frozenset(inspect.signature(_merge).parameters)
_MERGE_KEEPS_ARRAYS = "recreate_variables" in _MERGE_OPTIONS
MERGE_COPIES = "copy" not in _MERGE_OPTIONS
"""Whether `merge` makes new Variables. It stopped when that became an option."""


def _can_flatten(node: object) -> bool:
    try:
        _flatten(node, **_AS_GRAPH)
    except (ValueError, RuntimeError):
        return False
    return True


_NEEDS_WRAPPING = not _can_flatten([np.zeros(1)])


class _BareArray(Variable):  # type: ignore[misc]
    """Carries an array attribute through the releases that allow only Variables."""


class _Root(Module):  # type: ignore[misc]
    """Carries a single Variable through the releases that want a container."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _FlatState(list[tuple[Path, Any]]):
    """Pairs of a path and a leaf, for the releases without a `FlatState`."""

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for path, _ in self)

    @property
    def leaves(self) -> list[Any]:
        return [leaf for _, leaf in self]

    def to_nested_state(self) -> Any:
        return nest(self)


FLAT_STATES: tuple[Any, ...] = (_FlatState, *([_statelib.FlatState] if _HAS_FLAT_STATE else []))


def nest(pairs: Pairs) -> Any:
    """A `State` with these leaves, or the leaf itself if its path is empty."""
    root: dict[Any, Any] = {}
    for path, leaf in pairs:
        if not path:
            return leaf
        level = root
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = leaf
    return State(root)


def state_items(state: Mapping[Any, Any]) -> Any:
    """A `State`'s own `items` wraps every level anew, which is slow."""
    return (state.raw_mapping if isinstance(state, State) else state).items()


def pairs_of(state: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The paths and leaves of a `State`, a nested dict, a flat state or a single leaf."""
    if isinstance(state, (dict, State)):
        for key, value in state_items(state):
            yield from pairs_of(value, (*path, key))
    elif type(state) in FLAT_STATES:
        yield from state
    else:
        yield path, state


def to_variable(leaf: Any) -> Any:
    """A leaf of a `State` as a Variable. Anything else is returned as it is."""
    is_copy = flax_adapter.is_state_leaf(leaf) and not isinstance(leaf, Variable)
    return leaf.to_variable() if is_copy else leaf


def stands_for(leaf: Any, obj: Any) -> bool:
    """Whether the leaf is what a `State` has for this Variable or array."""
    if flax_adapter.STATE_HOLDS_VARIABLES or not isinstance(obj, Variable):
        return leaf is obj
    return type(leaf) is nnx.VariableState and (leaf.type, id(leaf.value)) == (
        type(obj),
        id(flax_adapter.raw_value(obj)),
    )


def as_merged(leaf: Any) -> Any:
    """What `merge` puts in its result for a leaf of a `State`."""
    if MERGE_COPIES and flax_adapter.STATE_HOLDS_VARIABLES and isinstance(leaf, Variable):
        return leaf.copy()
    return to_variable(leaf)


def is_merged_from(leaf: Any, obj: Any) -> bool:
    """Whether `as_merged` accounts for this Variable or array of a result."""
    if not (MERGE_COPIES and flax_adapter.STATE_HOLDS_VARIABLES and isinstance(obj, Variable)):
        return stands_for(leaf, obj)
    return type(leaf) is type(obj) and flax_adapter.raw_value(leaf) is flax_adapter.raw_value(obj)


def _replace(node: object, replacement: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with each Variable and bare array passed through a function."""
    flat = walk([node], ["node"])
    layout = flat.layout
    given = {
        index: replacement(flat.objects[index])
        for index, entry in enumerate(layout.entries)
        if entry.is_state() and layout.holder(index) == index
    }
    return layout.value(layout.roots[0], rebuild_around(flat, given))


def _flatten_wrapped(node: object, options: dict[str, Any]) -> tuple[Any, Pairs]:
    wrapped = _replace(
        node, lambda x: _BareArray(x) if isinstance(x, (jax.Array, np.ndarray)) else x
    )
    is_single = isinstance(wrapped, Variable)
    graphdef, state = _flatten(_Root(wrapped) if is_single else wrapped, **options)
    return graphdef, [
        (() if is_single else path, leaf.value if leaf.type is _BareArray else leaf)
        for path, leaf in pairs_of(state)
    ]


def flatten(node: object, **options: Any) -> tuple[Any, Any]:
    """The `GraphDef` and the flat state, with shared references kept."""
    if lacking := options.keys() - _FLATTEN_OPTIONS:
        raise UnsupportedError(f"`flatten` of this Flax has no option `{lacking.pop()}`.")
    if isinstance(node, State) and not flax_adapter.STATE_HOLDS_VARIABLES:
        node = jax.tree.map(to_variable, node, is_leaf=flax_adapter.is_state_leaf)
    if not _NEEDS_WRAPPING:
        found: tuple[Any, Any] = _flatten(node, **options, **_AS_GRAPH)
        return found
    try:
        # Flax fills `ref_index` as it goes, so an attempt that fails would spoil it.
        graphdef, state = _flatten_wrapped(node, options) if options else _flatten(node)
    except (ValueError, RuntimeError):
        graphdef, state = _flatten_wrapped(node, options)
    pairs = state if isinstance(state, list) else list(pairs_of(state))
    return graphdef, _statelib.FlatState(pairs, sort=False) if _HAS_FLAT_STATE else _FlatState(
        pairs
    )


def _leaf_paths(nodedef: Any, path: Path = ()) -> Iterator[Path]:
    """Where the leaves go, on the releases whose `merge` takes no list."""
    for attribute in getattr(nodedef, "attributes", ()):
        if hasattr(nodedef, "subgraphs"):  # then `attributes` holds only the keys
            key, child = attribute, nodedef.subgraphs.get(attribute, nodedef.leaves.get(attribute))
        else:
            key, child = attribute.key, attribute.value
        if isinstance(child, graphlib.VariableDef):
            yield (*path, key)
        elif isinstance(child, graphlib.NodeDef) and type(attribute).__name__ != "StaticAttribute":
            yield from _leaf_paths(child, (*path, key))


def _merge_wrapped(graphdef: Any, states: Sequence[Any]) -> Any:
    if type(states[0]) is not list:
        base = ("content",) if graphdef.type is _Root else ()
        pairs = [(base + path, leaf) for state in states for path, leaf in pairs_of(state)]
        node = _merge(graphdef, nest(pairs))
        if all(flax_adapter.is_state_leaf(leaf) for _, leaf in pairs):
            return node.content if base else node
    elif _HAS_FLAT_STATE:
        node = graphlib.unflatten(graphdef, states[0])
    else:
        node = _merge(graphdef, nest(list(zip(_leaf_paths(graphdef), states[0], strict=True))))
    node = node.content if type(node) is _Root else node
    return _replace(node, lambda x: flax_adapter.raw_value(x) if type(x) is _BareArray else x)


def merge(graphdef: Any, states: Sequence[Any], recreate_variables: bool) -> Any:
    if _MERGE_KEEPS_ARRAYS:
        return _merge(graphdef, *states, recreate_variables=recreate_variables)
    is_list = type(states[0]) is list
    if _NEEDS_WRAPPING:
        node = _merge_wrapped(graphdef, states)
    elif is_list:
        node = graphlib.unflatten(graphdef, states[0])
    else:
        nested = (s if isinstance(s, (dict, State)) else nest(list(pairs_of(s))) for s in states)
        node = _merge(graphdef, *nested)
    if recreate_variables:
        return node
    leaves = states[0] if is_list else [leaf for state in states for _, leaf in pairs_of(state)]
    bare = set(map(id, leaves))

    def as_given(leaf: object) -> Any:
        value = flax_adapter.raw_value(leaf) if isinstance(leaf, Variable) else leaf
        return value if id(value) in bare else leaf

    return _replace(node, as_given)


def is_graphdef(value: object) -> bool:
    """Whether the value can be the first argument of `merge`."""
    return type(value).__module__ in (graphlib.__name__, _statelib.__name__) and not isinstance(
        value, State
    )
