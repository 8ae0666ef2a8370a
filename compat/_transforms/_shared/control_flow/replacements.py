"""A Variable that is replaced by code which may not run: a branch, or the step of a loop."""

import dataclasses
from collections.abc import Callable, Sequence

from compat._core.call.outcome import Outcome
from compat_engine.errors import ControlFlowError
from compat_engine.objects import kinds
from compat_engine.objects.layout import PLAIN, Layout, listing

Renewed = frozenset[int]


def _is_value(layout: Layout, index: int) -> bool:
    """Whether a new object is right in any case."""
    entry = layout.entries[index]
    if entry.kind.is_node:
        return layout.is_in_state(index)
    return entry.is_copy or bool(entry.context & PLAIN)


def after_one_of(
    outcome: Outcome, ways: Sequence[Renewed], taken: Callable[[], int | None], doubt: str
) -> Outcome:
    """The outcome with the replacements of the way that was `taken`. Asking that may wait."""
    layout, renewed = outcome.changes.before, frozenset().union(*ways)
    doubtful = {i for i in renewed - frozenset.intersection(*ways) if not _is_value(layout, i)}
    if doubtful and (way := taken()) is not None:
        renewed -= doubtful - ways[way]
    elif doubtful:
        renewed -= set(filter(layout.is_bridged, doubtful))
        entries = layout.entries
        if lost := sorted(i for i in doubtful & renewed if entries[i].kind in kinds.VARIABLES):
            raise ControlFlowError(
                f"A Variable is replaced by a new one:{listing(map(layout.name, lost))}While "
                f"tracing it is not known {doubt}, and so which Variable should be there "
                "afterwards. Write its value instead: `variable[...] = value`."
            )
    if renewed == outcome.changes.renewed:
        return outcome
    changes = dataclasses.replace(outcome.changes, renewed=renewed)
    return dataclasses.replace(outcome, changes=changes)


def after_loop(outcome: Outcome, has_run: Callable[[], int | None]) -> Outcome:
    """What no module holds is handed on in the carry, and leaves the caller's objects alone."""
    layout, renewed = outcome.changes.before, outcome.changes.renewed
    if not renewed:
        return outcome
    loose = frozenset(
        index
        for index in renewed
        if not any(layout.entries[above].kind.is_node for above in layout.ancestors(index))
    )
    return after_one_of(outcome, (loose, renewed), has_run, "whether the loop takes a step")
