"""`while_loop`: a loop for as long as a traced condition holds."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from compat._core.call.outcome import Output
from compat._core.call.public import public
from compat._core.modes.choice import Flags
from compat._transforms._shared.control_flow.loops import advance, loop_output
from compat._transforms._shared.control_flow.operands import ControlFlow, Traced
from compat._transforms._shared.control_flow.replacements import after_loop
from compat._transforms._shared.control_flow.write_set import WriteSet, uncached
from compat._transforms._shared.decorators import refusing_other_keywords
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ControlFlowError
from compat_engine.objects.layout import Layout, listing

T = TypeVar("T")
_Carry = tuple[list[Any], list[Any]]


def _holds(layout: Layout, predicate: Traced, leaves: list[object]) -> object:
    outcome, values = predicate(*leaves)
    changes = outcome.changes
    if changes.writes or changes.edits:
        names = dict.fromkeys(map(layout.name, (*changes.writes, *changes.edits)))
        raise ControlFlowError(
            f"The predicate of `while_loop` must not write, but it changed:{listing(names)}"
            "Move the write into the body, and carry its result to the predicate."
        )
    return outcome.rebuild_result(leaves, values)


def _run(flow: ControlFlow) -> Output:
    """Outside a trace, the loop also carries a flag that tells whether it took a step."""
    layout, flag = flow.layout, [] if jax_adapter.is_tracing() else [False]

    def combine(functions: list[Traced], leaves: list[object]) -> Output:
        state, (predicate, body) = WriteSet(layout, leaves, layout.roots[0]), functions

        def test(carry: _Carry) -> object:
            return _holds(layout, predicate, state.leaves_with(carry[0]))

        def step(carry: _Carry) -> _Carry:
            return advance(state, body, carry[0], state.leaves_with(carry[0])), [True] * len(flag)

        def attempt() -> list[object]:
            final, has_run = jax.lax.while_loop(test, uncached(step), (state.initial(), flag))
            return [*final, *has_run]

        return loop_output(layout, state, attempt)

    outcome, values = flow.run("while_loop", combine)
    has_run = values.pop() if flag else None
    return after_loop(outcome, lambda: None if has_run is None else int(has_run)), values


@public
@refusing_other_keywords
def while_loop(
    cond_fun: Callable[[T], object],
    body_fun: Callable[[T], T],
    init_val: T,
    *,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> T:
    """Run `while cond_fun(val): val = body_fun(val)` as one compiled loop.

    Modules in the carry are updated in place. As in JAX, the loop has no reverse-mode gradient.

    Args:
        cond_fun: Takes the carry, and returns a boolean scalar: whether to go on. It must not
            write, except to refs.
        body_fun: Takes the carry, and returns the next. It must keep the structure, shapes and
            types, and return the modules where they came in.
        init_val: The first carry. Put in it every module that the body writes.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        The last carry. The modules in it are the caller's own.

    Modes:
        No mode lets a step change a module's structure. Only legacy mode lets it hand on a new
        Variable in place of one that no module holds. Tree mode refuses shared objects. See "Modes"
        in the docs, also for modules that the function captures.

    Example:
        Apply a layer that doubles its input, until the result reaches 100.

        >>> layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.constant(2), rngs=nnx.Rngs(0))
        >>> def step(carry):
        ...     layer, x = carry
        ...     return layer, layer(x)
        >>> _, x = compat.while_loop(lambda carry: carry[1][0] < 100, step, (layer, jnp.ones(1)))
        >>> x.tolist()
        [128.0]
    """
    flow = ControlFlow(
        (cond_fun, body_fun), [init_val], Flags(graph, graph_updates).mode(), carry=0
    )
    result: T = flow.last_carry(_run(flow))
    return result
