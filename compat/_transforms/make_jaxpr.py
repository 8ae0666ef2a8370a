"""`make_jaxpr`: the program that a function of modules traces to."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from typing_extensions import TypedDict, Unpack

from compat._core.call.parameters import Numbers
from compat._core.call.transformed import Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import (
    AnyResult,
    transform,
)
from compat._transforms._shared.tracing import Tracing
from compat_engine.adapters import jax_adapter
from compat_engine.adapters.jax_adapter import to_abstract


class MakeJaxprOptions(TypedDict, total=False):
    axis_env: Sequence[tuple[Hashable, int]] | None
    return_shape: bool
    abstracted_axes: object


class MakeJaxpr(Tracing):
    def __init__(
        self, function: Function, flags: Flags, static: Numbers, options: MakeJaxprOptions
    ) -> None:
        super().__init__(function, flags)
        self._static = self._parameters.select("static_argnums", static)
        self._options = jax_adapter.supported(jax.make_jaxpr, options)

    def _run(self, call: Call) -> object:
        options: dict[str, Any] = self._options | {"return_shape": True}
        make: Function = jax.make_jaxpr(self._flat_function(call), **options)
        jaxpr, (outcome, values) = make(*call.flat.leaves)
        call.report(outcome)
        if not self._options.get("return_shape"):
            return jaxpr
        return jaxpr, outcome.rebuild_result(list(map(to_abstract, call.flat.leaves)), values)


@transform(AnyResult)
def make_jaxpr(
    f: Function,
    /,
    *,
    static_argnums: Numbers = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[MakeJaxprOptions],
) -> Function:
    """Show the JAX program to which a function of modules traces. Nothing is run or written.

    Use it as `make_jaxpr(f, ...)` or as a decorator.

    Args:
        f: A function, a callable module, a bound method or a partial.
        static_argnums: The positions of arguments that are not traced.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.make_jaxpr`, such as `axis_env` and `return_shape`.

    Returns:
        A function with the arguments of `f` that gives the jaxpr. Its inputs are the arrays in the
        arguments. Its outputs are the written state, and then the result. With `return_shape=True`
        the function gives a pair: the jaxpr, and the result with shapes in place of arrays.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. See docs/modes.md, also for modules that the function
        captures.

    Example:
        >>> norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        >>> jaxpr = compat.make_jaxpr(lambda norm, x: norm(x))(norm, jnp.ones((8, 3)))
        >>> [output.shape for output in jaxpr.out_avals]  # two statistics, then the result
        [(3,), (3,), (8, 3)]
    """
    return MakeJaxpr(f, Flags(graph, graph_updates), static_argnums, options).for_user()
