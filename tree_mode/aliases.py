"""Finding modules and Variables that are reached by several paths."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tree_mode import kinds
from tree_mode.changes import Changes
from tree_mode.layout import Layout, Place


class Alias(NamedTuple):
    index: int  # type: ignore[assignment]
    what: str
    paths: list[str]


def _first_state(layout: Layout, index: int, variables_only: bool) -> str | None:
    """Names the entry by the first Variable in it, or by itself if it is a module without any."""
    entry = layout.entries[index]
    below = [layout.entries[i] for i in layout.below(index) if layout.entries[i].kind.is_node]
    variables = Counter(node.cls.__name__ for node in below if node.kind in kinds.VARIABLES)
    if entry.kind in kinds.VARIABLES:
        return entry.cls.__name__
    if variables:
        return f"{', '.join(variables)} in a {entry.cls.__name__}"
    return entry.cls.__name__ if below and not variables_only else None


def _aliases(
    layout: Layout, repeats: list[tuple[int, Place]], variables_only: bool
) -> Iterator[Alias]:
    places = defaultdict(list)
    for index, place in repeats:
        places[index].append(place)
    for index, later in places.items():
        if what := _first_state(layout, index, variables_only):
            yield Alias(index, what, [layout.name(index), *(layout.name_at(*at) for at in later)])


def shared(layout: Layout) -> list[Alias]:
    """Containers that hold only arrays and static values may be shared in every mode."""
    return list(_aliases(layout, layout.repeats, False))


def _later_repeats(changes: Changes) -> list[tuple[int, Place]]:
    return changes.after.repeats[len(changes.before.repeats) :]


def returned_inputs(changes: Changes) -> list[Alias]:
    """Inputs with Variables that the result or an edit refers to."""
    count = len(changes.before.entries)
    repeats = [repeat for repeat in _later_repeats(changes) if repeat[0] < count]
    return list(_aliases(changes.after, repeats, True))


def shared_outputs(changes: Changes) -> list[Alias]:
    count = len(changes.before.entries)
    repeats = [repeat for repeat in _later_repeats(changes) if repeat[0] >= count]
    return list(_aliases(changes.after, repeats, False))
