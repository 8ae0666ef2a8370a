"""`fori_loop`: a loop over a range of numbers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from compat._core.call.outcome import Output
from compat._core.call.public import public
from compat._core.modes.choice import Flags
from compat._transforms._shared.control_flow.loops import advance, loop_output
from compat._transforms._shared.control_flow.operands import ControlFlow, Traced
from compat._transforms._shared.control_flow.replacements import after_loop
from compat._transforms._shared.control_flow.write_set import WriteSet, uncached
from compat._transforms._shared.decorators import refusing_other_keywords
from compat_engine.adapters import jax_adapter

T = TypeVar("T")


def _known(bound: Any) -> Any:
    """None for a traced bound. One that is known now stays so, which makes a gradient possible."""
    if isinstance(bound, jax_adapter.Tracer) or np.ndim(bound):
        return None
    is_weak = isinstance(bound, int) or getattr(bound, "weak_type", False)
    return np.asarray(bound).item() if is_weak else np.asarray(bound)[()]


def _run(flow: ControlFlow, lower: object, upper: object, unroll: int | bool | None) -> Output:
    layout, known = flow.layout, (_known(lower), _known(upper))

    def combine(functions: list[Traced], leaves: list[object], *traced: object) -> Output:
        state, (start, stop) = WriteSet(layout, leaves, layout.roots[1]), traced or known

        def step(counter: object, carry: list[object]) -> list[object]:
            return advance(state, functions[0], carry, [counter, *state.leaves_with(carry)[1:]])

        def attempt() -> Any:
            return jax.lax.fori_loop(start, stop, uncached(step), state.initial(), unroll=unroll)

        return loop_output(layout, state, attempt)

    is_traced = any(bound is None for bound in known)
    outcome, values = flow.run("fori_loop", combine, *((lower, upper) if is_traced else ()))
    return after_loop(outcome, lambda: None if is_traced else int(known[0] < known[1])), values


@public
@refusing_other_keywords
def fori_loop(
    lower: object,
    upper: object,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> T:
    """Run `for i in range(lower, upper): val = body_fun(i, val)` as one compiled loop.

    Modules in the carry are updated in place. The loop has a reverse-mode gradient only if neither
    bound is traced.

    Args:
        lower: The first value of `i`.
        upper: The value of `i` before which the loop stops.
        body_fun: Takes `i` and the carry, and returns the next carry. It must keep the structure,
            shapes and types, and return the modules where they came in.
        init_val: The first carry. Put in it every module that the body writes.
        unroll: How many steps one round of the compiled loop holds. True means all of them. It
            needs bounds that are not traced.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        The last carry. The modules in it are the caller's own.

    Modes:
        No mode lets a step change a module's structure. Only legacy mode lets it hand on a new
        Variable in place of one that no module holds. Tree mode refuses shared objects. See "Modes"
        in the docs, also for modules that the function captures.

    Example:
        >>> def observe(i, norm):
        ...     norm(jnp.full((4, 1), 8.0))
        ...     return norm
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> compat.fori_loop(0, 3, observe, norm) is norm
        True
        >>> norm.mean[...].tolist()  # 4, then 6, then 7
        [7.0]
    """
    flow = ControlFlow((body_fun,), [0, init_val], Flags(graph, graph_updates).mode(), carry=1)
    result: T = flow.last_carry(_run(flow, lower, upper, unroll))
    return result
