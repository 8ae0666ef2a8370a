"""`while_loop` and `fori_loop`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from compat._core.boundary import Outcome, Output
from compat._core.modes import Flags
from compat._core.tracebacks import user_facing
from compat._transforms.control import ControlFlow, Traced
from compat._transforms.write_set import WriteSet, check_loop_edits
from tree_mode import jax_adapter
from tree_mode.changes import no_changes
from tree_mode.errors import ControlFlowError
from tree_mode.layout import Layout, listing
from tree_mode.rebuild import rebuild_below

T = TypeVar("T")


def _advance(state: WriteSet, body: Traced, carry: list[Any], leaves: list[Any]) -> list[Any]:
    state.expect(zip(state.indices, carry, strict=True))
    carry = state.step(body, leaves)[0]
    check_loop_edits(state.outcomes[-1])
    return carry


def _loop_output(layout: Layout, state: WriteSet, attempt: Callable[[], Any]) -> Output:
    final = state.settle(attempt, "the steps of a loop")
    # With `jax.disable_jit`, a loop of no steps never calls its body.
    outcome = state.outcomes[-1] if state.outcomes else Outcome(no_changes(layout))
    carried = dict(zip(state.indices, final, strict=True))
    return outcome, [carried[index] for index in outcome.changes.writes]


def _while_loop(
    layout: Layout, functions: list[Traced], _: None, __: Any, leaves: list[Any]
) -> Output:
    state, (predicate, body) = WriteSet(layout, leaves, layout.roots[0]), functions

    def test(carry: list[Any]) -> Any:
        current = state.leaves_with(carry)
        outcome, values = predicate(*current)
        changes = outcome.changes
        if changes.writes or changes.edits:
            names = dict.fromkeys(map(layout.name, (*changes.writes, *changes.edits)))
            raise ControlFlowError(
                f"The predicate of `while_loop` must not write, but it changed:{listing(names)}"
                "Move the write into the body, and carry its result to the predicate."
            )
        given = dict(zip((*layout.leaves, *changes.outputs), (*current, *values), strict=True))
        return rebuild_below(changes.after, [changes.result], given)[0]

    def step(carry: list[Any]) -> list[Any]:
        return _advance(state, body, carry, state.leaves_with(carry))

    return _loop_output(layout, state, lambda: jax.lax.while_loop(test, step, state.initial()))


@user_facing
def while_loop(
    cond_fun: Callable[[T], Any],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> T:
    """`while cond_fun(val): val = body_fun(val)`. Modules in the carry are updated in place."""
    flow = ControlFlow(
        (cond_fun, body_fun), [init_val], Flags(graph, graph_updates).mode(), carry=0
    )
    layout = flow.flat.layout
    result: T = layout.value(layout.roots[0], flow.run(_while_loop, None)[1])
    return result


def _fori_loop(
    layout: Layout, functions: list[Traced], static: Any, bounds: Any, leaves: list[Any]
) -> Output:
    state, (known, unroll) = WriteSet(layout, leaves, layout.roots[1]), static
    lower, upper = bounds or (bound for _, bound in known)

    def step(counter: Any, carry: list[Any]) -> list[Any]:
        return _advance(state, functions[0], carry, [counter, *state.leaves_with(carry)[1:]])

    def attempt() -> Any:
        return jax.lax.fori_loop(lower, upper, step, state.initial(), unroll=unroll)

    return _loop_output(layout, state, attempt)


def _as_static(bound: Any) -> tuple[type, Any] | None:
    """A bound that is known now stays so, which makes the loop differentiable."""
    if isinstance(bound, jax_adapter.Tracer) or np.ndim(bound):
        return None
    is_weak = isinstance(bound, int) or getattr(bound, "weak_type", False)
    value = np.asarray(bound).item() if is_weak else np.asarray(bound)[()]
    return type(value), value


@user_facing
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, T], T],
    init_val: T,
    *,
    unroll: int | bool | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> T:
    """`for i in range(lower, upper): val = body_fun(i, val)`. Modules are updated in place."""
    flow = ControlFlow((body_fun,), [0, init_val], Flags(graph, graph_updates).mode(), carry=1)
    known = _as_static(lower), _as_static(upper)
    static, bounds = (known, ()) if all(known) else (None, (lower, upper))
    layout = flow.flat.layout
    result: T = layout.value(layout.roots[1], flow.run(_fori_loop, (static, unroll), *bounds)[1])
    return result
