"""`vmap`, and `transform_metadata`, which treats annotations as a mapped axis does."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax

from compat._core.annotations import PARTITION_NAME
from compat._core.transformed import Call, transform
from compat._flax_names import Carry
from compat._transforms import axes
from compat._transforms.grouping import Grouped
from tree_mode import jax_adapter


class Vmap(axes.OverAxis):
    def __init__(self, options: dict[str, Any], *common: Any) -> None:
        super().__init__(*common)
        self._options = jax_adapter.supported(jax.vmap, options)

    def _run(self, call: Call) -> Any:
        self._admit(call)
        prefixes = self._assign(call)
        body = self._mapped_body(call, prefixes)
        leaf_axes = prefixes.of_leaves()
        mapped = [at for at, axis in enumerate(leaf_axes) if axis is not None]
        in_axes = tuple(leaf_axes[at] for at in mapped)

        def wrap(function: Callable[..., Any], out_axes: list[Any]) -> Any:
            return jax.vmap(function, in_axes, out_axes, **self._options)

        if self._options["axis_size"] is not None:  # JAX 0.4 would ignore one that does not fit
            axes.check_sizes(call.flat, leaf_axes, self._options["axis_size"])
        grouped = Grouped(body, call.flat.leaves, mapped)
        likely = {0, None, *in_axes, *self._in_axes.values, *self._out_axes.values}
        try:
            output = grouped.run(wrap, likely)
        except (TypeError, ValueError, IndexError):
            if (outcome := grouped.outcome) is None:
                axes.check_sizes(call.flat, leaf_axes, self._options["axis_size"])
                raise
            found = zip(
                outcome.changes.outputs, outcome.output_prefixes(), grouped.batched, strict=True
            )
            varying = [index for index, axis, is_batched in found if axis is None and is_batched]
            if varying:
                raise axes.unmapped_but_varying("vmap", outcome, varying) from None
            raise
        return call.finish(*output)


@transform
def vmap(
    f: Callable[..., Any],
    /,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
    transform_metadata: Mapping[str, Any] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """Map a function over an axis. State is written back along the axis that it came in on."""
    options |= {"axis_name": axis_name, "axis_size": axis_size, "spmd_axis_name": spmd_axis_name}
    return Vmap(options, f, in_axes, out_axes, transform_metadata, graph, graph_updates)


class TransformMetadata(axes.OverAxis):
    _markers = (None, Carry)

    def _run(self, call: Call) -> Any:
        self._admit(call)
        body = self._mapped_body(
            call, self._assign(call), returns_only_arrays=False, is_checked=False
        )
        return call.finish(*body(*call.flat.leaves))


@transform
def transform_metadata(
    f: Callable[..., Any],
    /,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    partition: str | None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Name the axis of an enclosing `vmap` or `scan` in the sharding annotations."""
    return TransformMetadata(
        f, in_axes, out_axes, {PARTITION_NAME: partition}, graph, graph_updates
    )
