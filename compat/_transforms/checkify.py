"""`checkify`: run-time checks as a returned error."""

from typing import Any

from jax.experimental import checkify as jax_checkify

from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import (
    AnyResult,
    transform,
)


class Checkify(Transformed):
    def __init__(self, function: Function, flags: Flags, errors: frozenset[Any]) -> None:
        super().__init__(function, flags)
        self._errors = errors

    def _run(self, call: Call) -> object:
        self._admit(call)
        checked = jax_checkify.checkify(self._body(call).named(), self._errors)
        error, output = checked(*call.flat.leaves)
        return error, call.finish(*output)


@transform(AnyResult)
def checkify(
    f: Function,
    errors: frozenset[Any] = jax_checkify.user_checks,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Make a function return its failed run-time checks as a value, so that they work under `jit`.

    Its writes are kept, whether or not a check fails. Use it as `checkify(f, ...)` or as a
    decorator.

    Args:
        f: A function, a callable module, a bound method or a partial.
        errors: What to check: a set from `jax.experimental.checkify`, such as `float_checks`, or a
            union of them. The default covers your own calls of its `check`.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function with the arguments of `f` that gives `(error, result)`. `error.get()` is the
        message, or None if all went well. `error.throw()` raises it.

    Modes:
        Only legacy mode lets `f` change a module's structure or return an input Variable. Tree mode
        refuses shared objects. See docs/modes.md, also for modules that the function
        captures.

    Example:
        >>> from jax.experimental.checkify import check
        >>> @compat.checkify
        ... def forward(layer, x):
        ...     check(jnp.isfinite(x).all(), "bad input")
        ...     return layer(x)
        >>> error, y = forward(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), jnp.array([1.0, jnp.inf]))
        >>> "bad input" in error.get()
        True
    """
    return Checkify(f, Flags(graph, graph_updates), errors).for_user()
