"""`vmap`, and `transform_metadata`, which treats annotations as a mapped axis does."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax

from compat._core.annotations import PARTITION_NAME, AxisAnnotations
from compat._core.transformed import Call, Transformed, transform
from compat._transforms import axes
from compat._transforms.grouping import Grouped
from tree_mode import jax_adapter
from tree_mode.prefixes import ANY, Assignment


class Vmap(Transformed):
    def __init__(
        self,
        function: Any,
        in_axes: Any,
        out_axes: Any,
        metadata: Mapping[str, Any] | None,
        options: dict[str, Any],
        *flags: Any,
    ) -> None:
        super().__init__(function, *flags)
        self._in_axes = self._argument_prefix("in_axes", in_axes)
        self._out_axes = self._prefix("out_axes", out_axes)
        axes.require_axes(self._in_axes, None)
        axes.require_axes(self._out_axes, None)
        self._annotations = AxisAnnotations(metadata)
        self._options = jax_adapter.supported(jax.vmap, options)

    def _run(self, call: Call) -> Any:
        self._admit(call)
        prefixes = Assignment.of(call.flat, self._specs(call, self._in_axes, keywords=0), "in_axes")
        result_prefix = self._out_axes.spec, "out_axes"
        body = self._body(
            call, prefixes=prefixes, result_prefix=result_prefix, annotations=self._annotations
        )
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
        except (TypeError, ValueError):
            if grouped.output is None:
                axes.check_sizes(call.flat, leaf_axes, self._options["axis_size"])
                raise
            outcome, values = grouped.output
            found = zip(outcome.changes.outputs, outcome.output_prefixes(), values, strict=True)
            varying = [
                i for i, axis, value in found if axis is None and jax_adapter.is_batched(value)
            ]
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
    return Vmap(f, in_axes, out_axes, transform_metadata, options, graph, graph_updates)


class TransformMetadata(Transformed):
    def __init__(
        self, function: Any, in_axes: Any, out_axes: Any, partition: str | None, *flags: Any
    ) -> None:
        super().__init__(function, *flags)
        self._in_axes = self._argument_prefix("in_axes", in_axes)
        self._out_axes = self._prefix("out_axes", out_axes)
        self._annotations = AxisAnnotations({PARTITION_NAME: partition})

    def _run(self, call: Call) -> Any:
        self._admit(call)
        specs = self._specs(call, self._in_axes, keywords=0, hidden=ANY)
        body = self._body(
            call,
            prefixes=Assignment.of(call.flat, specs, "in_axes"),
            result_prefix=(self._out_axes.spec, "out_axes"),
            annotations=self._annotations,
            returns_only_arrays=False,
            is_checked=False,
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
    return TransformMetadata(f, in_axes, out_axes, partition, graph, graph_updates)
