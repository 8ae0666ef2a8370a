"""`shard_map`: one function body for each device of a mesh."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from compat._core import guards, placement
from compat._core.boundary import Outcome
from compat._core.transformed import Call, Transformed, transform
from compat._transforms.grouping import Grouped
from tree_mode import jax_adapter
from tree_mode.assignment import Assignment
from tree_mode.errors import ArgumentError, PrefixError
from tree_mode.layout import listing

_REPLICATED = jax.sharding.PartitionSpec()


def _output_specs(outcome: Outcome) -> list[Any]:
    return [_REPLICATED if spec is None else spec for spec in outcome.output_prefixes()]


class ShardMap(Transformed):
    def __init__(
        self, function: Any, mesh: Any, in_specs: Any, out_specs: Any, options: Any, *flags: Any
    ) -> None:
        super().__init__(function, *flags)
        self._mesh, self._options = mesh, options
        self._in_specs = self._argument_prefix("in_specs", in_specs)
        self._out_specs = self._prefix("out_specs", out_specs)

    def _run(self, call: Call) -> Any:
        self._admit(call)
        layout, leaves = call.flat.layout, call.flat.leaves
        specs = self._specs(call, self._in_specs, keywords=_REPLICATED)
        prefixes = Assignment.of(call.flat, specs, "in_specs")
        body = self._body(
            call, prefixes=prefixes, result_prefix=(self._out_specs.spec, "out_specs")
        )
        hidden = set(layout.leaves_below(*(layout.roots[root] for root in call.form.hidden)))
        mapped = [
            at for at, i in enumerate(layout.leaves) if prefixes.specs[i] is not None or i in hidden
        ]
        indices = [layout.leaves[at] for at in mapped]
        guards.require_arrays(layout, indices, [leaves[at] for at in mapped])
        in_specs = tuple(_REPLICATED if i in hidden else prefixes.specs[i] for i in indices)
        jax_shard_map = jax_adapter.shard_map(self._mesh, *self._options)

        def wrap(function: Callable[..., Any], out_specs: list[Any]) -> Any:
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
        if call.mode.backend.graph_updates and isinstance(mesh, jax.sharding.Mesh):
            explicit = placement.state_shardings(prefixes).items()
            shardings = {index: jax.sharding.NamedSharding(mesh, spec) for index, spec in explicit}
            return call.finish(outcome, values, shardings)
        return call.finish(outcome, values)


@transform
def shard_map(
    f: Callable[..., Any],
    /,
    *,
    mesh: Any = None,
    in_specs: Any,
    out_specs: Any,
    axis_names: Iterable[Hashable] = frozenset(),
    check_vma: bool | None = None,
    check_rep: bool | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """Run a function on each shard. `check_vma` and `check_rep` are two names for one option."""
    checks = {check for check in (check_vma, check_rep) if check is not None}
    if len(checks) > 1:
        raise ArgumentError("`check_vma` and `check_rep` are the same option. Pass one of them.")
    jax_options = frozenset(axis_names), all(checks), options
    return ShardMap(f, mesh, in_specs, out_specs, jax_options, graph, graph_updates)
