"""Transforms that only trace: `eval_shape` and `make_jaxpr`. They write nothing back."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from compat._core import guards
from compat._core.boundary import Outcome
from compat._core.parameters import Numbers
from compat._core.tracebacks import user_facing
from compat._core.transformed import Call, Transformed, reshaping_transform
from tree_mode import flax_adapter, jax_adapter, kinds
from tree_mode.jax_adapter import to_abstract
from tree_mode.rebuild import rebuild_below
from tree_mode.walk import walk


def abstract_result(inputs: Sequence[Any], outcome: Outcome, values: Sequence[Any]) -> Any:
    """The result as new objects throughout, even where the function returned an input."""
    changes = outcome.changes
    leaves = dict(zip(changes.before.leaves, inputs, strict=True))
    leaves.update(zip(changes.outputs, values, strict=True))
    return rebuild_below(changes.after, [changes.result], leaves)[0]


def _report_shardings(result: Any) -> None:
    """Tracing does not show the sharding that an annotation asks for on automatic mesh axes."""
    layout, objects, _ = walk([result], ["result"])
    context = jax_adapter.context_mesh()
    for entry, variable in zip(layout.entries, objects, strict=True):
        if entry.kind not in kinds.VARIABLES:
            continue
        value, mesh = flax_adapter.raw_value(variable), entry.aux.get("mesh") or context
        if not isinstance(value, jax.ShapeDtypeStruct):
            continue
        traced = getattr(value.sharding, "spec", None)
        sharding = flax_adapter.partition_spec(variable)
        if not isinstance(sharding, jax.sharding.Sharding):
            if mesh is None or (sharding is None and traced is not None and any(traced)):
                continue
            if not isinstance(sharding, jax.sharding.PartitionSpec):
                sharding = jax.sharding.PartitionSpec()
            sharding = jax.sharding.NamedSharding(mesh, sharding)
        sharded = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
        flax_adapter.set_raw_value(variable, sharded)


class _Tracing(Transformed):
    def _flat_function(self, call: Call) -> Callable[..., Any]:
        self._admit(call)
        guards.require_arrays(call.flat.layout, call.flat.layout.leaves, call.flat.leaves)
        return self._body(call, may_return_captured=True).named()


class EvalShape(_Tracing):
    def _run(self, call: Call) -> Any:
        outcome, values = jax.eval_shape(self._flat_function(call), *call.flat.leaves)
        call.report(outcome)
        result = abstract_result(list(map(to_abstract, call.flat.leaves)), outcome, values)
        _report_shardings(result)
        return result


@user_facing
def eval_shape(
    f: Callable[..., Any],
    /,
    *args: Any,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **kwargs: Any,
) -> Any:
    """The result of `f(*args, **kwargs)` with shapes, types and shardings in place of arrays."""
    return EvalShape(f, graph, graph_updates)._public()(*args, **kwargs)


class MakeJaxpr(_Tracing):
    def __init__(
        self, function: Any, static: Numbers, options: dict[str, Any], *flags: Any
    ) -> None:
        super().__init__(function, *flags)
        self._static = self._parameters.select("static_argnums", static)
        self._options = jax_adapter.supported(jax.make_jaxpr, options)

    def _run(self, call: Call) -> Any:
        options: dict[str, Any] = self._options | {"return_shape": True}
        make: Any = jax.make_jaxpr(self._flat_function(call), **options)
        jaxpr, (outcome, values) = make(*call.flat.leaves)
        call.report(outcome)
        if not self._options.get("return_shape"):
            return jaxpr
        return jaxpr, abstract_result(list(map(to_abstract, call.flat.leaves)), outcome, values)


@reshaping_transform
def make_jaxpr(
    f: Callable[..., Any],
    /,
    *,
    static_argnums: Numbers = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """A function that gives the jaxpr of `f`, with outputs for written state, then the result."""
    return MakeJaxpr(f, static_argnums, options, graph, graph_updates)
