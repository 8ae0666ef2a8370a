"""Flax's `flatten` and `merge` with one behaviour on every release.

Older releases get arrays and single Variables in wrappers. A pickled `GraphDef` names those here.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from compat_engine.adapters import flax as flax_adapter
from compat_engine.adapters.flax import FlatState, State, Variable, nnx
from compat_engine.errors import UnsupportedError
from compat_engine.objects.paths import Path
from compat_engine.objects.rebuild import rebuild_around
from compat_engine.objects.walk import walk

Pairs = Sequence[tuple[Path, Any]]


def _can_flatten(node: object) -> bool:
    try:
        flax_adapter.flatten(node)
    except (ValueError, RuntimeError):
        return False
    return True


_NEEDS_WRAPPING = not _can_flatten([np.zeros(1)])


class _BareArray(Variable):  # type: ignore[misc]
    """Carries an array attribute through the releases that allow only Variables."""


class _Root(nnx.Module):  # type: ignore[misc]
    """Carries a single Variable through the releases that want a container."""

    def __init__(self, content: object) -> None:
        self.content = content


class _FlatState(list[tuple[Path, Any]]):
    """Pairs of a path and a leaf, for the releases without a `FlatState`."""

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for path, _ in self)

    @property
    def leaves(self) -> list[Any]:
        return [leaf for _, leaf in self]

    def to_nested_state(self) -> object:
        return nest(self)


FLAT_STATES: tuple[type[Pairs], ...] = (_FlatState, *([FlatState] if FlatState else []))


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


def pairs_of(state: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The paths and leaves of a `State`, a nested dict, a flat state or a single leaf."""
    if isinstance(state, (dict, State)):
        for key, value in flax_adapter.state_items(state):
            yield from pairs_of(value, (*path, key))
    elif type(state) in FLAT_STATES:
        yield from state
    else:
        yield path, state


def _replace(node: object, replacement: Callable[[object], object]) -> object:
    """A copy of the containers, with each Variable and bare array passed through a function."""
    flat = walk([node], ["node"])
    layout = flat.layout
    given = {
        index: replacement(flat.objects[index])
        for index, entry in enumerate(layout.entries)
        if entry.is_state() and layout.holder(index) == index
    }
    return layout.value(layout.roots[0], rebuild_around(flat, given))


def _flatten_wrapped(node: object, options: dict[str, object]) -> tuple[object, Pairs]:
    wrapped = _replace(
        node, lambda x: _BareArray(x) if isinstance(x, (jax.Array, np.ndarray)) else x
    )
    is_single = isinstance(wrapped, Variable)
    graphdef, state = flax_adapter.flatten(_Root(wrapped) if is_single else wrapped, **options)
    return graphdef, [
        (() if is_single else path, leaf.value if leaf.type is _BareArray else leaf)
        for path, leaf in pairs_of(state)
    ]


def flatten(node: object, **options: object) -> tuple[Any, Any]:
    """The `GraphDef` and the flat state, with shared references kept."""
    if lacking := options.keys() - flax_adapter.FLATTEN_OPTIONS:
        raise UnsupportedError(f"`flatten` of this Flax has no option `{lacking.pop()}`.")
    if isinstance(node, State) and not flax_adapter.STATE_HOLDS_VARIABLES:
        node = jax.tree.map(flax_adapter.to_variable, node, is_leaf=flax_adapter.is_state_leaf)
    if not _NEEDS_WRAPPING:
        return flax_adapter.flatten(node, **options)
    try:
        # Flax fills `ref_index` as it goes, so an attempt that fails would spoil it.
        graphdef, state = _flatten_wrapped(node, options) if options else flax_adapter.flatten(node)
    except (ValueError, RuntimeError):
        graphdef, state = _flatten_wrapped(node, options)
    pairs = state if isinstance(state, list) else list(pairs_of(state))
    return graphdef, FlatState(pairs, sort=False) if FlatState else _FlatState(pairs)


def _merge_wrapped(graphdef: Any, states: Sequence[object]) -> object:
    if type(states[0]) is not list:
        base = ("content",) if graphdef.type is _Root else ()
        pairs = [(base + path, leaf) for state in states for path, leaf in pairs_of(state)]
        node = flax_adapter.merge(graphdef, nest(pairs))
        if all(flax_adapter.is_state_leaf(leaf) for _, leaf in pairs):
            return node.content if base else node
    elif FlatState:
        node = flax_adapter.unflatten(graphdef, states[0])
    else:
        paths = flax_adapter.leaf_paths(graphdef)
        node = flax_adapter.merge(graphdef, nest(list(zip(paths, states[0], strict=True))))
    node = node.content if type(node) is _Root else node
    return _replace(node, lambda x: flax_adapter.raw_value(x) if type(x) is _BareArray else x)


def merge(graphdef: object, states: Sequence[Any], recreate_variables: bool) -> object:
    if flax_adapter.MERGE_KEEPS_ARRAYS:
        return flax_adapter.merge(graphdef, *states, recreate_variables=recreate_variables)
    is_list = type(states[0]) is list
    if _NEEDS_WRAPPING:
        node = _merge_wrapped(graphdef, states)
    elif is_list:
        node = flax_adapter.unflatten(graphdef, states[0])
    else:
        nested = (s if isinstance(s, (dict, State)) else nest(list(pairs_of(s))) for s in states)
        node = flax_adapter.merge(graphdef, *nested)
    if recreate_variables:
        return node
    leaves = states[0] if is_list else [leaf for state in states for _, leaf in pairs_of(state)]
    bare = set(map(id, leaves))

    def as_given(leaf: object) -> object:
        value = flax_adapter.raw_value(leaf) if isinstance(leaf, Variable) else leaf
        return value if id(value) in bare else leaf

    return _replace(node, as_given)
