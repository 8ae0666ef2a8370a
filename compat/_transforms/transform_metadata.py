"""`transform_metadata`: treats sharding annotations as a mapped axis does."""

from compat._core.call.transformed import Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._reexports import Carry
from compat._transforms._shared.decorators import (
    SameType,
    transform,
)
from compat._transforms._shared.mapping import axes
from compat._transforms._shared.mapping.axes import Axes
from compat_engine.prefixes.annotations import PARTITION_NAME


class TransformMetadata(axes.OverAxis):
    _markers = (None, Carry)

    def _run(self, call: Call) -> object:
        self._admit(call)
        body = self._mapped_body(
            call, self._assign(call), returns_only_arrays=False, is_checked=False
        )
        return call.finish(*body(*call.flat.leaves))


@transform(SameType)
def transform_metadata(
    f: Function,
    /,
    *,
    in_axes: object = 0,
    out_axes: object = 0,
    partition: str | None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Name the axis of an enclosing `vmap` or `scan` in the Variables' sharding annotations.

    It changes no array. Inside `f` the annotations lack the entry of the mapped axis, and outside
    they have it. The `transform_metadata=` keyword of `vmap` and `scan` does the same. Use it as
    `transform_metadata(f, ...)` or as a decorator.

    Args:
        f: The function that the enclosing transform maps.
        in_axes: The `in_axes` of the enclosing transform.
        out_axes: Its `out_axes`.
        partition: The mesh axis over which the mapped axis is sharded, or None for no sharding.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function that is called like `f`.

    Modes:
        Only legacy mode takes a `StateAxes`. Tree mode refuses shared objects. What `f` may change
        is up to the enclosing transform.

    Example:
        >>> @compat.vmap
        ... @compat.transform_metadata(partition="layers")
        ... def create(scale):
        ...     return nnx.Param(scale * jnp.ones(3), sharding=("model",), eager_sharding=False)
        >>> stack = create(jnp.ones(2))
        >>> specs = nnx.get_partition_spec(compat.state({"w": stack}))
        >>> [tuple(spec) for spec in jax.tree.leaves(specs)]
        [('layers', 'model')]
    """
    over = Axes(in_axes, out_axes, {PARTITION_NAME: partition})
    return TransformMetadata(f, Flags(graph, graph_updates), over).for_user()
