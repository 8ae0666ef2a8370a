"""In legacy mode, explicit input shardings also place the caller's arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tree_mode import jax_adapter
from tree_mode.assignment import Assignment
from tree_mode.changes import Changes, no_changes
from tree_mode.layout import PLAIN, Flat
from tree_mode.prefixes import ANY
from tree_mode.writeback import write_back


def state_shardings(prefixes: Assignment) -> dict[int, Any]:
    """The explicit sharding of each array that a module or a Variable holds."""
    layout = prefixes.layout
    return {
        index: prefixes.specs[index]
        for index in layout.leaves
        if not layout.entries[index].context & PLAIN
        and prefixes.specs[index] is not ANY
        and prefixes.specs[index] is not None
    }


def _needs_moving(array: Any, sharding: Any) -> bool:
    if not isinstance(array, jax.Array) or isinstance(array, jax_adapter.Tracer):
        return False
    if jax_adapter.is_ref(array):
        return False
    if isinstance(sharding, jax.sharding.PartitionSpec):
        return bool(getattr(array.sharding, "spec", None) != sharding)
    if isinstance(sharding, jax.sharding.Sharding):
        is_named = isinstance(array.sharding, type(sharding))
        return array.sharding != sharding and not (
            is_named and array.sharding.is_equivalent_to(sharding, array.ndim)
        )
    return False  # a memory layout, which JAX requires the array to have already


@functools.lru_cache(maxsize=64)
def _mover(shardings: tuple[Any, ...]) -> Callable[..., Sequence[Any]]:
    return jax.jit(lambda *arrays: arrays, out_shardings=shardings)


def place_unwritten(flat: Flat, changes: Changes, shardings: Mapping[int, Any]) -> Flat:
    """Written state comes back placed. This moves the rest, ahead of the write-back."""
    written = set(changes.writes)
    moving = [
        index
        for index, sharding in shardings.items()
        if index not in written and _needs_moving(flat.objects[index], sharding)
    ]
    if not moving or jax_adapter.is_tracing():
        return flat
    moved = _mover(tuple(shardings[i] for i in moving))(*(flat.objects[i] for i in moving))
    placed = Changes(flat.layout, no_changes(flat.layout).after, tuple(moving))
    objects = list(write_back(flat, placed, moved)[1])
    for index, array in zip(moving, moved, strict=True):
        objects[index] = array
    return flat._replace(objects=objects)
