"""`shard_map`: one function body for each device of a mesh."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
from typing_extensions import TypedDict, Unpack

from compat._core.call import guards
from compat._core.call.outcome import Outcome
from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import (
    SameType,
    transform,
)
from compat._transforms._shared.mapping.output_groups import Grouped
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ArgumentError, PrefixError
from compat_engine.objects.layout import listing

_REPLICATED = jax.sharding.PartitionSpec()


def _output_specs(outcome: Outcome) -> list[object]:
    return [_REPLICATED if spec is None else spec for spec in outcome.output_prefixes()]


class ShardMapOptions(TypedDict, total=False):
    auto: frozenset[Hashable]


class ShardMap(Transformed):
    def __init__(
        self,
        function: Function,
        flags: Flags,
        mesh: Any,
        in_specs: object,
        out_specs: object,
        axis_names: frozenset[Hashable],
        check: bool,
        options: ShardMapOptions,
    ) -> None:
        super().__init__(function, flags)
        self._mesh, self._axis_names, self._check, self._options = mesh, axis_names, check, options
        self._in_specs = self._argument_prefix("in_specs", in_specs)
        self._out_specs = self._prefix("out_specs", out_specs)

    def _run(self, call: Call) -> object:
        self._admit(call)
        layout, leaves = call.flat.layout, call.flat.leaves
        specs = self._specs(call, self._in_specs, keywords=_REPLICATED)
        prefixes = call.assign(specs, "in_specs")
        body = self._body(
            call, prefixes=prefixes, result_prefix=(self._out_specs.spec, "out_specs")
        )
        hidden = set(layout.leaves_below(*(layout.roots[root] for root in call.pattern.hidden)))
        mapped = [
            at for at, i in enumerate(layout.leaves) if prefixes.specs[i] is not None or i in hidden
        ]
        indices = [layout.leaves[at] for at in mapped]
        guards.require_arrays(layout, indices, [leaves[at] for at in mapped])
        in_specs = tuple(_REPLICATED if i in hidden else prefixes.specs[i] for i in indices)
        jax_shard_map = jax_adapter.shard_map(
            self._mesh, self._axis_names, self._check, self._options
        )

        def wrap(function: Function, out_specs: list[object]) -> Any:
            return jax_shard_map(function, in_specs=in_specs, out_specs=out_specs)

        likely = [_REPLICATED, *in_specs, *self._in_specs.values, *self._out_specs.values]
        grouped = Grouped(body, leaves, mapped)
        try:
            outcome, values = grouped.run(wrap, [s for s in likely if s is not None], _output_specs)
        except ValueError as error:
            if grouped.outcome is None:
                raise
            outcome = grouped.outcome
            outputs = zip(outcome.changes.outputs, _output_specs(outcome), strict=True)
            lines = [f"{outcome.changes.after.name(index)}: {spec}" for index, spec in outputs]
            raise PrefixError(
                f"An output does not fit its spec. Written state has its `in_specs`:"
                f"{listing(lines)}Shard it, or reduce it with `jax.lax.pmean`. JAX says: {error}"
            ) from None
        mesh = self._mesh or jax_adapter.context_mesh()
        has_devices = isinstance(mesh, jax.sharding.Mesh)
        placement = call.mode.backend.placement(prefixes, mesh) if has_devices else None
        return call.finish(outcome, values, placement)


@transform(SameType)
def shard_map(
    f: Function,
    /,
    *,
    mesh: Any = None,
    in_specs: object,
    out_specs: object,
    axis_names: Iterable[Hashable] = frozenset(),
    check_vma: bool | None = None,
    check_rep: bool | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[ShardMapOptions],
) -> Function:
    """Run a function on each device of a mesh, where it sees only that device's shards.

    Written state comes back with the spec that it went in with. Replicated state must be written
    alike on all devices, for instance after `jax.lax.pmean`. Use it as `shard_map(f, ...)` or as a
    decorator.

    Args:
        f: A function, a callable module, a bound method or a partial. The modules that it holds are
            replicated.
        mesh: The `jax.sharding.Mesh`. None means the mesh of the context.
        in_specs: How the arguments are cut into shards: one `PartitionSpec` for all positional
            arguments, or a tuple with an entry for each. An entry may be a `compat.prefix`. Keyword
            arguments that the tuple does not cover are replicated.
        out_specs: How the shards of the result are put together, in the same form.
        axis_names: The mesh axes that `f` handles itself. The compiler handles the others. If it is
            empty, `f` handles all.
        check_vma: Whether to check that replicated results and state are the same on all devices.
            None means True.
        check_rep: Another name for `check_vma`. Both work on every JAX.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to JAX's `shard_map`.

    Returns:
        A function that takes and gives whole arrays and modules. Wrap it in `compat.jit` for speed.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. Only legacy mode takes a `StateSharding`, and moves the arrays that
        `f` only reads to their `in_specs`. See docs/modes.md, also for modules that the
        function captures.

    Example:
        Replicate the layer, and spread the batch over the devices.

        >>> from jax.sharding import Mesh, PartitionSpec as P
        >>> mesh = Mesh(jax.devices(), ("data",))
        >>> @compat.jit
        ... @compat.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
        ... def mean_output(layer, x):
        ...     return jax.lax.pmean(layer(x).mean(axis=0), "data")
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> mean_output(layer, jnp.ones((2 * mesh.size, 2))).shape
        (3,)
    """
    checks = {check for check in (check_vma, check_rep) if check is not None}
    if len(checks) > 1:
        raise ArgumentError("`check_vma` and `check_rep` are the same option. Pass one of them.")
    flags, names = Flags(graph, graph_updates), frozenset(axis_names)
    return ShardMap(f, flags, mesh, in_specs, out_specs, names, all(checks), options).for_user()
