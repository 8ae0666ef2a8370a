"""In legacy mode, explicit input shardings also place the caller's arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax

from compat_engine.adapters import jax_adapter
from compat_engine.backend import Placement
from compat_engine.changes.changes import Changes
from compat_engine.changes.collect import no_changes
from compat_engine.changes.write_back import write_back
from compat_engine.objects.layout import PLAIN, Flat
from compat_engine.prefixes.assignment import Assignment
from compat_engine.prefixes.specs import ANY, Spec


def of(prefixes: Assignment, mesh: jax.sharding.Mesh | None) -> Placement:
    """Places each array that a module or a Variable holds and that has an explicit prefix."""
    layout = prefixes.layout
    shardings = {
        index: jax.sharding.NamedSharding(mesh, spec) if mesh else spec
        for index, spec in zip(layout.leaves, prefixes.of_leaves(), strict=True)
        if not layout.entries[index].context & PLAIN and spec is not ANY and spec is not None
    }
    return functools.partial(_place_unwritten, shardings)


def _needs_moving(array: object, sharding: Spec) -> bool:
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
def _mover(shardings: tuple[Spec, ...]) -> Callable[..., Sequence[jax.Array]]:
    return jax.jit(lambda *arrays: arrays, out_shardings=shardings)


def _place_unwritten(shardings: Mapping[int, Spec], flat: Flat, changes: Changes) -> Flat:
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
