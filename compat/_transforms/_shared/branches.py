"""What `cond` and `switch` share: every branch gives what any of them writes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from compat._core.boundary import Outcome, Output
from compat._core.function import Function
from compat._transforms._shared.control import Traced
from compat._transforms._shared.write_set import WriteSet
from compat_engine.changes.changes import Changes
from compat_engine.errors import ControlFlowError
from compat_engine.objects.differences import first_difference
from compat_engine.objects.layout import Layout, listing

Select = Callable[[Any, list[Function]], Any]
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


def branch(
    layout: Layout, functions: list[Traced], select: Select, dynamic: Any, leaves: list[Any]
) -> Output:
    state = WriteSet(layout, leaves)

    def as_branch(function: Traced) -> Callable[[], Any]:
        def run() -> tuple[list[Any], list[Any]]:
            written, outputs = state.step(function, leaves)
            first, changes = state.outcomes[0].changes, state.outcomes[-1].changes
            if changes is not first and changes.shape() != first.shape():
                raise _disagreement(first, changes)
            return written, [outputs[index] for index in changes.new_leaves]

        return run

    def attempt() -> Any:
        return select(dynamic[0], list(map(as_branch, functions)))

    written, new = state.settle(attempt, "branches")
    every = [outcome.changes for outcome in state.outcomes]
    renewed = frozenset().union(*(changes.renewed for changes in every))
    writes = tuple(sorted({index for changes in every for index in changes.writes}))
    union = dataclasses.replace(every[0], writes=writes, renewed=renewed, write_plan=None)
    by_index = dict(zip(state.indices, written, strict=True))
    notes = [note for outcome in state.outcomes for note in outcome.notes]
    return Outcome(union, notes=notes), [*(by_index[index] for index in writes), *new]
