"""What `cond` and `switch` share: every branch gives what any of them writes."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from compat._core.call.boundary import finish
from compat._core.call.outcome import Outcome, Output
from compat._core.function import Function
from compat._transforms._shared.control_flow.operands import ControlFlow, Traced
from compat._transforms._shared.control_flow.replacements import after_one_of
from compat._transforms._shared.control_flow.write_set import WriteSet
from compat_engine.adapters import jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.errors import ControlFlowError
from compat_engine.objects.differences import first_difference
from compat_engine.objects.layout import listing

Select = Callable[[Any, list[Function]], tuple[list[object], list[object]]]
"""JAX's function that picks a branch, by the traced value."""


def _disagreement(first: Changes, second: Changes) -> ControlFlowError:
    edits = [line for c in (first, second) for i in c.edits for line in c.edit_descriptions(i)]
    if edits:
        return ControlFlowError(
            f"The branches must make the same static changes and return the same structure:"
            f"{listing(dict.fromkeys(edits))}Which branch runs is not known while tracing. Make "
            "the change outside, or keep the value in a Variable of fixed shape."
        )
    return ControlFlowError(
        "The branches must return the same structure, static values and objects, but "
        f"{first_difference(first.after, second.after)}. Return only arrays."
    )


def run_one(
    flow: ControlFlow, name: str, select: Select, chooser: object, choice: Callable[[Any], int]
) -> Any:
    """`choice` gives the number of the branch, from a `chooser` that is not traced."""
    outcomes: dict[int, Outcome] = {}

    def combine(functions: list[Traced], leaves: list[object], chooser: object) -> Output:
        state = WriteSet(flow.layout, leaves)

        def as_branch(number: int, function: Traced) -> Function:
            def run() -> tuple[list[object], list[object]]:
                written, outputs = state.step(function, leaves)
                outcomes[number] = state.outcomes[-1]
                first, changes = state.outcomes[0].changes, state.outcomes[-1].changes
                if changes is not first and changes.shape() != first.shape():
                    raise _disagreement(first, changes)
                return written, [outputs[index] for index in changes.new_leaves]

            return run

        def attempt() -> tuple[list[object], list[object]]:
            return select(chooser, list(itertools.starmap(as_branch, enumerate(functions))))

        written, new = state.settle(attempt, "branches")
        union, by_index = _union(state.outcomes), dict(zip(state.indices, written, strict=True))
        return union, [*(by_index[index] for index in union.changes.writes), *new]

    def taken() -> int | None:
        return None if isinstance(chooser, jax_adapter.Tracer) else choice(chooser)

    union, values = flow.run(name, combine, chooser)
    ways = [outcomes[number].changes.renewed for number in sorted(outcomes)]
    outcome = after_one_of(union, ways, taken, "which branch runs")
    return finish(flow.flat, outcome, values)[0]


def _union(outcomes: list[Outcome]) -> Outcome:
    writes = tuple(sorted({index for outcome in outcomes for index in outcome.changes.writes}))
    changes = dataclasses.replace(outcomes[0].changes, writes=writes)
    return Outcome(changes, notes=[note for outcome in outcomes for note in outcome.notes])
