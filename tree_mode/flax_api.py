"""Flax's public functions with one behaviour on every release. Features are detected.

The originals come from Flax's submodules, because `compat run` replaces names on `flax.nnx`.
"""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tree_mode import flax_adapter, jax_adapter, kinds
from tree_mode.errors import UnsupportedError
from tree_mode.flax_adapter import Node, Variable, graphlib, nnx
from tree_mode.paths import Path
from tree_mode.rebuild import rebuild_around
from tree_mode.walk import walk

Pairs = Sequence[tuple[Path, Any]]

_statelib: Any = importlib.import_module("flax.nnx.statelib")
_objects: Any = importlib.import_module(Node.__module__)
_optimizers: Any = importlib.import_module("flax.nnx.training.optimizer")
_flatten, _merge = graphlib.flatten, graphlib.merge
_data = getattr(_objects, "data", None)

State: Any = _statelib.State
Module: Any = nnx.Module
Optimizer: Any = _optimizers.Optimizer
OptState, OptArray = _optimizers.OptState, _optimizers.OptArray
to_predicate: Callable[[Any], Callable[[Path, Any], Any]] = nnx.filterlib.to_predicate


# Flattening and merging

_FLATTEN_OPTIONS = frozenset(inspect.signature(_flatten).parameters)
_AS_GRAPH = {"graph": True} if "graph" in _FLATTEN_OPTIONS else {}
_HAS_FLAT_STATE = "with_paths" in _FLATTEN_OPTIONS
_MERGE_KEEPS_ARRAYS = "recreate_variables" in inspect.signature(_merge).parameters


def _can_flatten(node: Any) -> bool:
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
    elif type(state) is _FlatState or (_HAS_FLAT_STATE and type(state) is _statelib.FlatState):
        yield from state
    else:
        yield path, state


def to_variable(leaf: Any) -> Any:
    """A leaf of a `State` as a Variable. Anything else is returned as it is."""
    is_copy = flax_adapter.is_state_leaf(leaf) and not isinstance(leaf, Variable)
    return leaf.to_variable() if is_copy else leaf


def _replace(node: Any, replacement: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with each Variable and bare array passed through a function."""
    flat = walk([node], ["node"])
    layout = flat.layout
    given = {
        index: replacement(flat.objects[index])
        for index, entry in enumerate(layout.entries)
        if entry.kind in (kinds.LEAF, *kinds.VARIABLES) and layout.holder(index) == index
    }
    return layout.value(layout.roots[0], rebuild_around(flat, given))


def _flatten_wrapped(node: Any, options: dict[str, Any]) -> tuple[Any, Pairs]:
    wrapped = _replace(
        node, lambda x: _BareArray(x) if isinstance(x, (jax.Array, np.ndarray)) else x
    )
    is_single = isinstance(wrapped, Variable)
    graphdef, state = _flatten(_Root(wrapped) if is_single else wrapped, **options)
    return graphdef, [
        (() if is_single else path, leaf.value if leaf.type is _BareArray else leaf)
        for path, leaf in pairs_of(state)
    ]


def flatten(node: Any, **options: Any) -> tuple[Any, Any]:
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
    for key in getattr(nodedef, "attributes", ()):
        if key in nodedef.subgraphs:
            yield from _leaf_paths(nodedef.subgraphs[key], (*path, key))
        elif isinstance(nodedef.leaves.get(key), graphlib.VariableDef):
            yield (*path, key)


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

    def as_given(leaf: Any) -> Any:
        value = flax_adapter.raw_value(leaf) if isinstance(leaf, Variable) else leaf
        return value if id(value) in bare else leaf

    return _replace(node, as_given)


def is_graphdef(value: Any) -> bool:
    """Whether the value can be the first argument of `merge`."""
    return type(value).__module__ in (graphlib.__name__, _statelib.__name__) and not isinstance(
        value, State
    )


# Data attributes

_DATA_MAKES_FIELDS = _data is not None and "kwargs" in inspect.signature(_data).parameters


def data(value: Any) -> Any:
    return _data(value) if _data else value


class _DataField:
    """Marks its attribute as data, on the releases whose `data` makes no dataclass fields."""

    def __init__(self, field: Any) -> None:
        self._field = field

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, self._field)
        record = getattr(owner, flax_adapter.DATA_KEY, None)
        if record is not None:
            marked = (
                record | {name} if isinstance(record, frozenset) else record.update({name: True})
            )
            setattr(owner, flax_adapter.DATA_KEY, marked)


def data_field(**options: Any) -> Any:
    if _data and _DATA_MAKES_FIELDS:
        return _data(**options)
    return _DataField(dataclasses.field(**options))


def _is_state(value: Any) -> bool:
    return isinstance(value, (Node, Variable, *jax_adapter.ARRAY_CLASSES))


def holds_state(value: Any) -> bool:
    return any(map(_is_state, jax.tree.leaves(value, is_leaf=_is_state)))


def set_attribute(module: Any, name: str, value: Any) -> None:
    """Assign, even if the attribute was static and the value holds state."""
    setattr(module, name, data(value) if holds_state(value) else value)


def forget_attribute(module: Any, name: str) -> None:
    """Remove an attribute along with its data flag, which some releases would keep."""
    fields = vars(module)
    fields.pop(name, None)
    record = fields.get(flax_adapter.DATA_KEY)
    if isinstance(record, frozenset):
        fields[flax_adapter.DATA_KEY] = record - {name}
    elif record is not None and name in record:
        fields[flax_adapter.DATA_KEY] = type(record)({k: v for k, v in record.items() if k != name})


class NumberedModule(Module):  # type: ignore[misc]
    """A module whose attributes "0", "1", ... are the ints 0, 1, ... in state paths."""

    _pytree__has_int_keys = True

    if not hasattr(Node, "_pytree__has_int_keys"):

        def _graph_node_flatten(self) -> Any:
            items, metadata = super()._graph_node_flatten()
            items = [(flax_adapter.path_key(type(self), name), value) for name, value in items]
            return sorted(items, key=lambda item: (isinstance(item[0], str), item[0])), metadata

        def _graph_node_set_key(self, key: Any, value: Any) -> None:
            super()._graph_node_set_key(str(key), value)

        def _graph_node_pop_key(self, key: Any) -> Any:
            return super()._graph_node_pop_key(str(key))

        def _graph_node_init(self, attributes: Any) -> None:
            self.__dict__.update((str(key), value) for key, value in attributes)


# Variables


def take_metadata(variable: Any, leaf: Any) -> None:
    """Give a Variable the metadata of a leaf of a `State`, but keep how its value is stored."""
    own, items = flax_adapter.metadata(variable), leaf.get_metadata()
    flags = {key: own[key] for key in ("hijax", "ref") if key in flax_adapter.FLAG_METADATA}
    flax_adapter.set_metadata(variable, {**items, **flags})


def optimizer_variable(leaf: Any) -> Any:
    """The optimizer's Variable for a leaf that Optax derived from a parameter."""
    items, value = dict(leaf.get_metadata()), flax_adapter.leaf_value(leaf)
    if "optimizer_sharding" in items:
        key = next((key for key in flax_adapter.SHARDING_KEYS if key in items), "sharding")
        items[key] = items.pop("optimizer_sharding")
    can_shard = jax_adapter.is_array_like(value) and jax_adapter.context_mesh() is not None
    if can_shard and flax_adapter.STATE_HOLDS_VARIABLES:  # only the constructor shards eagerly
        return _optimizers.OptVariable(value, **items)
    return _optimizers.OptVariable.from_metadata(value, items)


# Views


def _dropout_view(self: Any, deterministic: bool | None = None) -> None:
    """
    Args:
      deterministic: True turns dropout off.
    """
    if deterministic is not None:
        self.deterministic = deterministic


def _batch_norm_view(self: Any, use_running_average: bool | None = None) -> None:
    """
    Args:
      use_running_average: True uses the stored statistics and leaves them unchanged.
    """
    if use_running_average is not None:
        self.use_running_average = use_running_average


def _attention_view(
    self: Any,
    deterministic: bool | None = None,
    decode: bool | None = None,
    batch_size: int | tuple[int, ...] | None = None,
    max_length: int | None = None,
) -> None:
    """
    Args:
      deterministic: True turns attention dropout off.
      decode: True attends one position at a time, through the cache.
      batch_size: The batch shape of a new cache.
      max_length: The number of positions in a new cache.
    """
    _dropout_view(self, deterministic)
    if decode is not None:
        self.decode = decode
        if batch_size is not None and max_length is not None and self.cached_key is None:
            batch = (batch_size,) if isinstance(batch_size, int) else batch_size
            self.init_cache((*batch, max_length, self.in_features), self.dtype)


_VIEWS: dict[type, Callable[..., None]] = {
    nnx.Dropout: _dropout_view,
    nnx.BatchNorm: _batch_norm_view,
    nnx.MultiHeadAttention: _attention_view,
}


def view_setter(cls: type) -> Callable[..., Any] | None:
    """The class's `set_view`, or a stand-in for the layers that gained one later."""
    own: Callable[..., Any] | None = getattr(cls, "set_view", None)
    return own or next((_VIEWS[base] for base in cls.__mro__ if base in _VIEWS), None)
