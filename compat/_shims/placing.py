"""Keeping weights and optimizer state on their own shardings, which may differ."""

from typing import Any

import jax

from compat._graph import nodes
from compat_engine.adapters import flax as flax_adapter, jax_adapter


def as_annotated(value: Any, variable: object, unannotated: Any = None) -> Any:
    """The value, sharded as the Variable's annotation says. Without a mesh it stays as it is."""
    sharding = flax_adapter.partition_spec(variable)
    sharding = unannotated if sharding is None else sharding
    if isinstance(sharding, jax.sharding.PartitionSpec):
        mesh = flax_adapter.metadata(variable).get("mesh") or jax_adapter.context_mesh()
        if mesh is None or not set(jax.tree.leaves(tuple(sharding))) <= set(mesh.axis_names):
            return value
        sharding = jax.sharding.NamedSharding(mesh, sharding)
    return value if sharding is None else jax_adapter.with_sharding(value, sharding)


def placed_like(variable: Any, value: Any) -> Any:
    """An update has the sharding of the state that it came from, and would pass that on."""
    old = nodes.plain_value(variable)
    if (
        not isinstance(old, jax.Array)
        or not isinstance(value, jax.Array)
        or old.shape != value.shape
    ):
        return value
    if not isinstance(value, jax_adapter.Tracer):
        is_moved = (
            not isinstance(old, jax_adapter.Tracer)
            and old.committed
            and old.sharding != value.sharding
        )
        return jax.device_put(value, old.sharding) if is_moved else value
    if (sharding := jax_adapter.explicit_sharding(old)) is not None:
        is_moved = jax_adapter.explicit_sharding(value) != sharding
        return jax_adapter.with_sharding(value, sharding) if is_moved else value
    # On automatic axes a trace does not show where an array lies, so the annotation decides.
    if flax_adapter.is_state_leaf(variable) and "optimizer_sharding" in variable.get_metadata():
        return as_annotated(value, variable, unannotated=jax.sharding.PartitionSpec())
    return value
