"""What can be restored from."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np

from compat._checkpoints import arrays
from compat._checkpoints.arrays import ArrayType
from compat._checkpoints.holdings import Key, show
from compat._graph import flax_graphs, nodes
from compat_engine.adapters import flax_adapter, jax_adapter
from compat_engine.errors import ArgumentError, CheckpointError


class Source(Protocol):
    types: dict[Key, ArrayType | None]
    """What is stored at each path. None is a stored None."""
    is_from_later_flax: bool
    """Whether it is known to be from Flax 0.11 or later."""

    def read(self, likes: Mapping[Key, Any]) -> dict[Key, Any]:
        """The values at these paths, each in the form and the place of the given array."""


def _leaves_of(tree: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(tree, flax_adapter.Node):
        raise ArgumentError(
            f"`source` has a {type(tree).__name__} at `{show(key)}`. Pass its `compat.state`."
        )
    if flax_adapter.is_state_leaf(tree):
        items: Mapping[Any, Any] = {"value": nodes.plain_value(tree)}
    elif isinstance(tree, flax_graphs.FLAT_STATES):
        items = dict(tree)
    elif isinstance(tree, Mapping):
        items = tree
    elif kind := nodes.container_kind(tree):
        items = nodes.children(tree, kind)
    else:
        yield key, nodes.plain_value(tree)
        return
    for name, child in items.items():
        steps = name if type(name) is tuple else (name,)  # a flat mapping has whole paths
        yield from _leaves_of(child, (*key, *map(str, steps)))


class InMemory:
    """A `State` or a nested mapping."""

    is_from_later_flax = False

    def __init__(self, tree: object) -> None:
        self._values: dict[Key, Any] = {}
        for key, value in _leaves_of(tree):
            if key in self._values:
                raise CheckpointError(f"`source` has `{show(key)}` twice, under two spellings.")
            if jax_adapter.is_abstract(value):
                raise CheckpointError(f"`source` is abstract at `{show(key)}`: it has no values.")
            if isinstance(value, jax.Array) and value.is_deleted():
                raise CheckpointError(
                    f"`source` was deleted at `{show(key)}`, probably by donation."
                )
            self._values[key] = value
        self.types = {k: None if v is None else ArrayType.of(v) for k, v in self._values.items()}

    def read(self, likes: Mapping[Key, Any]) -> dict[Key, Any]:
        return {key: self._copy(key, like) for key, like in likes.items()}

    def _copy(self, key: Key, like: Any) -> Any:
        """So that neither a donation of the target nor a write to the source reaches the other."""
        value = self._values[key]
        if arrays.is_key(value) and arrays.is_key(like) and value.dtype != like.dtype:
            raise CheckpointError(f"`{show(key)}` is a {value.dtype}, not a {like.dtype}.")
        value = arrays.raw(value)
        if isinstance(value, jax_adapter.ARRAY_CLASSES):
            is_free = arrays.sharding_of(like) is None and arrays.sharding_of(value) is not None
            value = np.array(value) if is_free else value.copy()  # type: ignore[attr-defined]
        return arrays.placed_like(value, like)
