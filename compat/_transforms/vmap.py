"""`vmap`: map over an axis."""

from collections.abc import Hashable, Mapping

import jax
from typing_extensions import TypedDict, Unpack

from compat._core.call.transformed import Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import (
    SameType,
    transform,
)
from compat._transforms._shared.mapping import axes
from compat._transforms._shared.mapping.axes import Axes
from compat._transforms._shared.mapping.output_groups import Grouped
from compat_engine.adapters import jax_adapter


class VmapOptions(TypedDict, total=False):
    sum_match: bool


class Vmap(axes.OverAxis):
    def __init__(
        self, function: Function, flags: Flags, over: Axes, options: Mapping[str, object]
    ) -> None:
        super().__init__(function, flags, over)
        self._options = jax_adapter.supported(jax.vmap, options)

    def _run(self, call: Call) -> object:
        self._admit(call)
        prefixes = self._assign(call)
        body = self._mapped_body(call, prefixes)
        leaf_axes = prefixes.of_leaves()
        mapped = [at for at, axis in enumerate(leaf_axes) if axis is not None]
        in_axes = tuple(leaf_axes[at] for at in mapped)

        def wrap(function: Function, out_axes: list[object]) -> Function:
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


@transform(SameType)
def vmap(
    f: Function,
    /,
    *,
    in_axes: object = 0,
    out_axes: object = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | None = None,
    transform_metadata: Mapping[str, object] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[VmapOptions],
) -> Function:
    """Run a function on every slice of an axis at once. Modules are sliced like arrays.

    Written state goes back along the axis that it came in on. State that is not mapped is written
    once, so its new value must be the same for all slices. Use it as `vmap(f, ...)` or as a
    decorator.

    Args:
        f: A function, a callable module, a bound method or a partial. The modules that it holds are
            not mapped.
        in_axes: The axis to map, as an int, or None to give every slice the whole value. Pass one
            for all positional arguments, or a tuple with an entry for each. An entry may be a
            container shaped like its argument, or a `compat.prefix` for the parts of a module.
            Keyword arguments that the tuple does not cover are mapped on axis 0.
        out_axes: Where the result gets the axis, in the same form. None is for a value that is the
            same for all slices.
        axis_name: A name by which collectives in `f`, such as `jax.lax.pmean`, refer to the axis.
        axis_size: The number of slices. It is needed only if no array is mapped.
        spmd_axis_name: The mesh axis, or a tuple of them, over which the mapped axis is sharded.
        transform_metadata: `{nnx.PARTITION_NAME: "name"}` gives the axis that name in the sharding
            annotations of the mapped Variables.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.vmap`.

    Returns:
        A function that takes the stacked arguments and gives the stacked results.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. Only legacy mode takes a `StateAxes`. See docs/modes.md, also
        for modules that the function captures.

    Example:
        Make an ensemble of five layers, and give them all the same input.

        >>> @compat.vmap
        ... def create(key):
        ...     return nnx.Linear(2, 3, rngs=nnx.Rngs(key))
        >>> ensemble = create(jax.random.split(jax.random.key(0), 5))
        >>> ensemble.kernel[...].shape
        (5, 2, 3)
        >>> predict = compat.vmap(lambda layer, x: layer(x), in_axes=(0, None))
        >>> predict(ensemble, jnp.ones(2)).shape
        (5, 3)
    """
    named = {"axis_name": axis_name, "axis_size": axis_size, "spmd_axis_name": spmd_axis_name}
    over = Axes(in_axes, out_axes, transform_metadata)
    return Vmap(f, Flags(graph, graph_updates), over, {**options, **named}).for_user()
