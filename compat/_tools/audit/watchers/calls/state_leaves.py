"""Aliases among the leaves of a `State`: plain values on Flax 0.10, and Variables afterwards."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from compat._tools.audit.journal import Observation
from compat._tools.audit.watchers.calls import plain_containers
from compat._tools.audit.watchers.calls.plain_containers import Copying
from compat._tools.findings.codes import Code
from compat_engine.adapters import flax as flax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.objects.layout import PLAIN, Flat, Layout

_CAUSE = "from Flax 0.11 a State holds Variables, and"
COPY = "a copy, such as jax.tree.map(lambda x: x, state)"


def positions(layout: Layout) -> list[int]:
    return [
        index
        for index, entry in enumerate(layout.entries)
        if entry.context & PLAIN
        and not entry.kind.is_node
        and flax_adapter.is_state_leaf_class(entry.cls)
    ]


def of_arguments(flat: Flat, leaves: Sequence[int]) -> Iterator[Observation]:
    """A layout does not show these aliases, so this is for every call."""
    for group in _repeated(flat, leaves):
        message = f"{_CAUSE} one State is passed twice"
        yield Observation(
            Code.REPEATED_ARGUMENT, "shared", _names(flat, group), f"pass {COPY}", message
        )


def of_result(changes: Changes, after: Flat, copyings: Sequence[Copying]) -> Iterator[Observation]:
    """Only the objects inside the trace tell whether a leaf of the result is an argument's."""
    given = len(changes.before.entries)
    for copies in map(plain_containers.copies_by_id, copyings):
        after = after._replace(objects=[copies.get(id(obj), obj) for obj in after.objects])
    for group in _repeated(after, positions(after.layout)):
        paths, fix = _names(after, group), f"return {COPY}"
        if group[0] >= given:
            message = f"{_CAUSE} one State is returned twice"
            yield Observation(Code.TIED_WEIGHTS, "shared", paths, fix, message)
        elif group[-1] >= given:
            message = f"{_CAUSE} the function returns a State that it was given"
            yield Observation(Code.RETURNED_INPUT, "legacy", paths, fix, message)


def _repeated(flat: Flat, leaves: Sequence[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in leaves:
        groups[id(flat.objects[index])].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _names(flat: Flat, group: list[int]) -> tuple[str, ...]:
    return tuple(map(flat.layout.name, group))
