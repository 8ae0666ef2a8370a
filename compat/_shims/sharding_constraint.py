"""`with_sharding_constraint`, which Flax had up to 0.11.1."""

from typing import TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compat._core.call.public import user_facing

T = TypeVar("T")


@user_facing
def with_sharding_constraint(x: T, axis_resources: object, mesh: Mesh | None = None) -> T:
    """Constrain the sharding of arrays, or do nothing where there is no mesh, on every Flax.

    Args:
        x: An array, or a pytree of them.
        axis_resources: A `PartitionSpec` for each array, in the same structure. None leaves the
            array, or all of them, as it is.
        mesh: The mesh that has those axes. By default it is the one in force.

    Returns:
        The same values.

    Modes:
        Nothing differs.

    Example:
        >>> compat.with_sharding_constraint(jnp.ones(2), jax.sharding.PartitionSpec("data")).shape
        (2,)
    """

    def constrain(spec: object, part: object) -> object:
        if spec is None:
            return part
        if mesh is not None and isinstance(spec, PartitionSpec):
            spec = NamedSharding(mesh, spec)
        try:
            return jax.lax.with_sharding_constraint(part, spec)
        except RuntimeError as error:  # no public function tells of `with mesh:`
            if "non-empty mesh" not in str(error):
                raise
            return part

    def is_spec(value: object) -> bool:
        return value is None or isinstance(value, PartitionSpec)

    constrained: T = jax.tree.map(constrain, axis_resources, x, is_leaf=is_spec)
    return constrained
