"""`pmap`: map over an axis, with one slice on each device."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.extend
from typing_extensions import TypedDict, Unpack

from compat._core.call import guards
from compat._core.call.outcome import Outcome, Output
from compat._core.call.parameters import Numbers
from compat._core.call.transformed import Cached, Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.compiling.partitioned import Partition, Partitioned, Variant
from compat._transforms._shared.decorators import (
    SameType,
    transform,
)
from compat._transforms._shared.mapping import axes
from compat._transforms._shared.mapping.axes import Axes
from compat_engine.adapters import jax_adapter
from compat_engine.prefixes.assignment import Assignment


class PmapOptions(TypedDict, total=False):
    global_arg_shapes: tuple[tuple[int, ...], ...] | None


class Pmap(axes.OverAxis, Cached[Partitioned]):
    _walks_first = 0

    def __init__(
        self,
        function: Function,
        flags: Flags,
        over: Axes,
        static: Numbers,
        donate: Numbers,
        options: Mapping[str, object],
    ) -> None:
        super().__init__(function, flags, over)
        self._static = self._parameters.select("static_broadcasted_argnums", static)
        self._donate = self._parameters.select("donate_argnums", donate)
        self._options = jax_adapter.supported(jax.pmap, options)
        if self._options["axis_name"] is None:
            # Some releases would make up a new one for each variant, and trace the body for each.
            self._options["axis_name"] = f"pmap_{id(self)}"

    def _build(self, call: Call, prefixes: Assignment | None) -> Partitioned:
        assert prefixes is not None
        in_axes, options = tuple(prefixes.of_leaves()), self._options
        guards.require_array_arguments(call.flat)
        axes.check_sizes(call.flat, in_axes, 1 if all(axis is None for axis in in_axes) else None)
        body = self._mapped_body(call, prefixes)

        def wrap(function: Function, partition: Partition) -> Function:
            out_axes = 0 if partition.outputs is None else (None, list(partition.outputs))
            donated = partition.donated
            return _restarting_pmap(
                function, in_axes=in_axes, out_axes=out_axes, donate_argnums=donated, **options
            )

        def check(
            traced: Callable[..., Output], outcome: Outcome, leaves: Sequence[object]
        ) -> None:
            _check_replicated_writes(traced, outcome, leaves, in_axes, options["axis_name"])

        return Partitioned(body, wrap, call.pattern.roots(self._donate), check)

    def _run(self, call: Call) -> object:
        program, traces = self._program(call)
        return program.run(Variant.call, call.flat, traces.captured_arrays)


def _restarting_pmap(function: Function, **options: Any) -> Function:
    """JAX 0.8 caches a trace that raised, and then fails on every later call of that function."""

    def start() -> Any:
        return jax.pmap(functools.wraps(function)(lambda *leaves: function(*leaves)), **options)

    mapped = start()

    def call(*leaves: object) -> object:
        nonlocal mapped
        try:
            return mapped(*leaves)
        except BaseException:
            mapped = start()
            raise

    return call


def _check_replicated_writes(
    traced: Callable[..., Output],
    outcome: Outcome,
    leaves: Sequence[Any],
    in_axes: tuple[object, ...],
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

    def probe(*arrays: object) -> None:
        values = program(*arrays)
        varying.extend(i for at, i in broadcast.items() if jax_adapter.is_batched(values[at]))

    size = jax.lax.psum(1, axis_name)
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


@transform(SameType)
def pmap(
    f: Function,
    /,
    *,
    axis_name: Hashable | None = None,
    in_axes: object = 0,
    out_axes: object = 0,
    static_broadcasted_argnums: Numbers = (),
    devices: Sequence[object] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: Numbers = (),
    transform_metadata: Mapping[str, object] | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[PmapOptions],
) -> Function:
    """Compile a function, and run it on each slice of an axis with one device for each.

    Written state goes back along the axis that it came in on. State that is not mapped must be
    written alike on all devices, for instance after `jax.lax.pmean`. Use it as `pmap(f, ...)` or as
    a decorator.

    Args:
        f: A function, a callable module, a bound method or a partial. The modules that it holds are
            not mapped.
        axis_name: A name by which collectives in `f` refer to the axis.
        in_axes: The axis to map, as an int, or None to give every device the whole value. Pass one
            for all positional arguments, or a tuple with an entry for each. An entry may be a
            `compat.prefix`. Keyword arguments that the tuple does not cover are mapped on axis 0.
        out_axes: Where the result gets the axis, in the same form.
        static_broadcasted_argnums: The positions of arguments that are neither traced nor mapped.
        devices: The devices to use. None leaves the choice to JAX.
        backend: The platform to use, such as "cpu". None means JAX's default.
        axis_size: The size of the axis over all processes. None lets JAX work it out.
        donate_argnums: The positions of arguments whose memory may be reused, as in `compat.jit`.
        transform_metadata: `{nnx.PARTITION_NAME: "name"}` gives the axis that name in the sharding
            annotations of the mapped Variables.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.pmap`.

    Returns:
        A function that takes the stacked arguments and gives the stacked results.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. Only legacy mode takes a `StateAxes`. See docs/modes.md, also
        for modules that the function captures.

    Example:
        Give each device the whole layer and its own batch.

        >>> layer, count = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jax.local_device_count()
        >>> forward = compat.pmap(lambda layer, x: layer(x), in_axes=(None, 0))
        >>> forward(layer, jnp.ones((count, 8, 2))).shape == (count, 8, 3)
        True
    """
    named = {
        "axis_name": axis_name,
        "devices": devices,
        "backend": backend,
        "axis_size": axis_size,
    }
    flags, over = Flags(graph, graph_updates), Axes(in_axes, out_axes, transform_metadata)
    static = static_broadcasted_argnums
    return Pmap(f, flags, over, static, donate_argnums, {**options, **named}).for_user()
