"""`eval_shape`: a function's result without its arrays."""

from collections.abc import Callable
from typing import TypeVar, cast

import jax

from compat._core.call.public import public
from compat._core.call.transformed import Call
from compat._core.modes.choice import Flags
from compat._transforms._shared.tracing import Tracing
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.adapters.jax_adapter import to_abstract
from compat_engine.objects import kinds
from compat_engine.objects.walk import walk

R = TypeVar("R")


def _report_annotations(result: object, settled: set[int]) -> None:
    """Tracing does not show the sharding that an annotation asks for on automatic mesh axes."""
    layout, objects, *_ = walk([result], ["result"])
    context = jax_adapter.context_mesh()
    for entry, variable in zip(layout.entries, objects, strict=True):
        if entry.kind not in kinds.VARIABLES:
            continue
        value, mesh = flax_adapter.raw_value(variable), entry.aux.get("mesh") or context
        if not isinstance(value, jax.ShapeDtypeStruct) or id(value) in settled:
            continue
        traced = getattr(value.sharding, "spec", None)
        is_final = any(traced or ()) or flax_adapter.shards_eagerly(entry.aux)
        is_traced = is_final and jax_adapter.explicit_sharding(value) is not None
        sharding = traced if is_traced else flax_adapter.partition_spec(variable)
        if not isinstance(sharding, jax.sharding.Sharding):
            if mesh is None or (sharding is None and traced is not None and any(traced)):
                continue
            if not isinstance(sharding, jax.sharding.PartitionSpec):
                sharding = jax.sharding.PartitionSpec()
            sharding = jax.sharding.NamedSharding(mesh, sharding)
        sharded = jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)
        flax_adapter.set_raw_value(variable, sharded)


class EvalShape(Tracing):
    def _run(self, call: Call) -> object:
        traced = jax.jit(self._flat_function(call)).trace(*call.flat.leaves)
        outcome, out_info = traced.out_info
        call.report(outcome)
        shapes = jax_adapter.output_shapes(out_info, traced.jaxpr)
        declared = jax_adapter.declared_shardings(traced.jaxpr.jaxpr)
        values = list(map(jax_adapter.abstract_on, shapes, declared))
        settled = set(map(id, values)) - set(map(id, shapes))
        result = outcome.rebuild_result(list(map(to_abstract, call.flat.leaves)), values)
        _report_annotations(result, settled)
        return result


@public
def eval_shape(
    f: Callable[..., R],
    /,
    *args: object,
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **kwargs: object,
) -> R:
    """Find what a call would return, without computing or allocating it. Nothing is written.

    Args:
        f: A function, a callable module, a bound method or a partial.
        *args: Its arguments, which may be abstract. They are traced, so put a size or another
            static value in a closure.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **kwargs: Its keyword arguments, which are traced too.

    Returns:
        The result as new objects, with a `jax.ShapeDtypeStruct` in place of each array. It has the
        sharding that the trace shows, such as the `out_shardings` of a `jit`. Under a mesh, a
        Variable that shows none has that of its annotation.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. See docs/modes.md, also for modules that the function
        captures.

    Example:
        >>> huge = compat.eval_shape(lambda: nnx.Linear(100_000, 200_000, rngs=nnx.Rngs(0)))
        >>> [leaf.shape for leaf in jax.tree.leaves(compat.state(huge))]
        [(200000,), (100000, 200000)]
    """
    return cast(R, EvalShape(f, Flags(graph, graph_updates)).for_user()(*args, **kwargs))
