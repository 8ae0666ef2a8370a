"""What `while_loop` and `fori_loop` share."""

from collections.abc import Callable
from typing import Any

from compat._core.call.outcome import Outcome, Output
from compat._transforms._shared.control_flow.operands import Traced
from compat._transforms._shared.control_flow.write_set import WriteSet, check_loop_edits
from compat_engine.changes.collect import no_changes
from compat_engine.objects.layout import Layout


def advance(state: WriteSet, body: Traced, carry: list[Any], leaves: list[Any]) -> list[Any]:
    state.expect(zip(state.indices, carry, strict=True))
    carry = state.step(body, leaves)[0]
    check_loop_edits(state.outcomes[-1])
    return carry


def loop_output(layout: Layout, state: WriteSet, attempt: Callable[[], Any]) -> Output:
    """`attempt` gives the last state. Whatever it gives after that follows the outputs."""
    final = state.settle(attempt, "the steps of a loop")
    # With `jax.disable_jit`, a loop of no steps never calls its body.
    outcome = state.outcomes[-1] if state.outcomes else Outcome(no_changes(layout))
    carried = dict(zip(state.indices, final, strict=False))
    return outcome, [*map(carried.get, outcome.changes.writes), *final[len(carried) :]]
