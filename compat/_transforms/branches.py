"""`cond` and `switch`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from compat._core.boundary import Outcome, Output
from compat._core.modes import Flags
from compat._core.tracebacks import user_facing
from compat._transforms.control import ControlFlow, Traced
from compat._transforms.write_set import WriteSet
from tree_mode.changes import Changes
from tree_mode.errors import ArgumentError, ControlFlowError
from tree_mode.layout import Layout, first_difference, listing

R = TypeVar("R")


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


def _branch(
    layout: Layout, functions: list[Traced], is_cond: bool, dynamic: Any, leaves: list[Any]
) -> Output:
    state = WriteSet(layout, leaves)

    def as_branch(function: Traced) -> Callable[[], Any]:
        def branch() -> tuple[list[Any], list[Any]]:
            written, outputs = state.step(function, leaves)
            first, changes = state.outcomes[0].changes, state.outcomes[-1].changes
            if changes is not first and changes.shape() != first.shape():
                raise _disagreement(first, changes)
            return written, [outputs[index] for index in changes.new_leaves]

        return branch

    def attempt() -> Any:
        branches = list(map(as_branch, functions))
        return jax.lax.cond(*dynamic, *branches) if is_cond else jax.lax.switch(*dynamic, branches)

    written, new = state.settle(attempt, "branches")
    every = [outcome.changes for outcome in state.outcomes]
    renewed = frozenset().union(*(changes.renewed for changes in every))
    writes = tuple(sorted({index for changes in every for index in changes.writes}))
    union = dataclasses.replace(every[0], writes=writes, renewed=renewed, write_plan=None)
    by_index = dict(zip(state.indices, written, strict=True))
    return Outcome(union), [*(by_index[index] for index in writes), *new]


@user_facing
def cond(
    pred: Any,
    true_fun: Callable[..., R],
    false_fun: Callable[..., R],
    *operands: Any,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> R:
    """Call one of two functions on the operands. The writes of that one are kept."""
    flow = ControlFlow((true_fun, false_fun), operands, Flags(graph, graph_updates).mode())
    result: R = flow.run(_branch, True, pred)[0]
    return result


@user_facing
def switch(
    index: Any,
    branches: Sequence[Callable[..., R]],
    *operands: Any,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> R:
    """Call `branches[index]` on the operands. As in JAX, the index is clamped."""
    if not (functions := tuple(branches)):
        raise ArgumentError("`switch` needs at least one branch.")
    flow = ControlFlow(functions, operands, Flags(graph, graph_updates).mode())
    result: R = flow.run(_branch, False, index)[0]
    return result
