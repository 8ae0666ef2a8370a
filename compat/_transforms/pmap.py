"""`pmap`: map over an axis, with one slice on each device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.extend

from compat._core import guards
from compat._core.boundary import Outcome, Output
from compat._core.parameters import Numbers
from compat._core.transformed import Cached, Call, transform
from compat._transforms import axes
from compat._transforms.partitioned import Partition, Partitioned
from tree_mode import jax_adapter
from tree_mode.assignment import Assignment


class Pmap(axes.OverAxis, Cached):
    _walks_first = 0

    def __init__(
        self, static: Numbers, donate: Numbers, options: dict[str, Any], *common: Any
    ) -> None:
        super().__init__(*common)
        self._static = self._parameters.select("static_broadcasted_argnums", static)
        self._donate = self._parameters.select("donate_argnums", donate)
        self._options = jax_adapter.supported(jax.pmap, options)

    def _build(self, call: Call, prefixes: Assignment | None) -> Partitioned:
        assert prefixes is not None
        in_axes, options = tuple(prefixes.of_leaves()), self._options
        guards.require_arrays(call.flat.layout, call.flat.layout.leaves, call.flat.leaves)
        axes.check_sizes(call.flat, in_axes, 1 if all(axis is None for axis in in_axes) else None)
        body = self._mapped_body(call, prefixes)

        def wrap(function: Callable[..., Any], partition: Partition) -> Any:
            out_axes = 0 if partition.outputs is None else (None, list(partition.outputs))
            donated = partition.donated
            return jax.pmap(
                function, in_axes=in_axes, out_axes=out_axes, donate_argnums=donated, **options
            )

        def check(traced: Callable[..., Output], outcome: Outcome, leaves: Sequence[Any]) -> None:
            _check_replicated_writes(traced, outcome, leaves, in_axes, options["axis_name"])

        return Partitioned(body, wrap, call.form.roots(self._donate), check)

    def _run(self, call: Call) -> Any:
        program: Partitioned = self._program(call)
        output = program.run(lambda v: v.function(*v.arguments(call.flat, call.captured)))
        return call.finish(*output)


def _check_replicated_writes(
    traced: Callable[..., Output],
    outcome: Outcome,
    leaves: Sequence[Any],
    in_axes: tuple[Any, ...],
    axis_name: Hashable,
) -> None:
    """`pmap` would keep the first device's value unasked. Batching shows if they differ."""
    changes, prefixes = outcome.changes, outcome.output_prefixes()
    in_result = set(changes.after.leaves_below(changes.result)) - set(changes.writes)
    broadcast = {
        at: index
        for at, index in enumerate(changes.outputs)
        if prefixes[at] is None and index not in in_result
    }
    if not broadcast:
        return
    program = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(traced)(*leaves))
    varying: list[int] = []

    def probe(*arrays: Any) -> None:
        values = program(*arrays)
        varying.extend(i for at, i in broadcast.items() if jax_adapter.is_batched(values[at]))

    size = 2 if axis_name is None else jax.lax.psum(1, axis_name)
    shapes = [
        jax.ShapeDtypeStruct(leaf.shape if axis is None else (size, *leaf.shape), leaf.dtype)
        for leaf, axis in zip(leaves, in_axes, strict=True)
    ]
    leading = tuple(None if axis is None else 0 for axis in in_axes)
    try:
        jax.eval_shape(jax.vmap(probe, leading, axis_name=axis_name, axis_size=size), *shapes)
    except NotImplementedError:
        return  # some collectives cannot be batched, such as those over groups of devices
    if varying:
        raise axes.unmapped_but_varying("pmap", outcome, varying)


@transform
def pmap(
    f: Callable[..., Any],
    /,
    *,
    axis_name: Hashable | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: Numbers = (),
    devices: Sequence[Any] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: Numbers = (),
    transform_metadata: Mapping[str, Any] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """Map a function over devices. Broadcast state must be written alike on all of them."""
    options |= {
        "axis_name": axis_name,
        "devices": devices,
        "backend": backend,
        "axis_size": axis_size,
    }
    common = f, in_axes, out_axes, transform_metadata, graph, graph_updates
    return Pmap(static_broadcasted_argnums, donate_argnums, options, *common)
