"""The no-alias rule: a module or Variable is reached by one path, in arguments and results."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from compat_engine.adapters.flax import nnx
from compat_engine.changes.changes import Changes
from compat_engine.errors import AliasError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Layout, Place, listing
from compat_engine.prefixes.assignment import Conflict
from tree_mode.remedies import GRAPH_KEYWORD, LEGACY_KEYWORDS

# Never a copy: the two would train apart, and nothing would say so.
_KEEP_THE_TIE = (
    "To keep the tie, pass a shared argument once, or hold a shared Variable or layer in one place "
    "and hand it to its other users at the call"
)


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


def _refuse(found: list[Alias], mode: str, remedy: str, keywords: str = GRAPH_KEYWORD) -> None:
    if found:
        lines = [f"Duplicate {a.what} found at paths: {', '.join(a.paths)}" for a in found]
        raise AliasError(
            f"{mode.capitalize()} mode does not support Variable aliasing here:"
            f"{listing(lines, limit=50)}{remedy}, or pass {keywords}."
        )


def check_inputs(layout: Layout) -> None:
    if layout.repeats:
        _refuse(shared(layout), "tree", _KEEP_THE_TIE)


def _returns_inputs_in_state(changes: Changes) -> bool:
    after, count = changes.after, len(changes.before.entries)
    holders = (place.parent for index, place in _later_repeats(changes) if index < count)
    return any(
        holder >= 0 and (after.entries[holder].cls is nnx.State or after.is_in_state(holder))
        for holder in holders
    )


def check_returned_inputs(changes: Changes, mode: str) -> None:
    remedy = "The caller's object is updated in place, so leave it out of the result"
    if _returns_inputs_in_state(changes):
        remedy = "A State holds the model's own Variables. Return `compat.state(..., copy=True)`"
    _refuse(returned_inputs(changes), mode, remedy, LEGACY_KEYWORDS)


def check_outputs(changes: Changes) -> None:
    _refuse(shared_outputs(changes), "tree", "Return each object in one place only")


def refuse_conflict(conflict: Conflict) -> NoReturn:
    """A list or dict of bare arrays may be shared even here, but not under two prefixes."""
    raise AliasError(
        f"Inconsistent aliasing detected. `{conflict.option}` gives one shared {conflict.what} two "
        f"prefixes:{listing(conflict.claims)}Give both the same prefix, or each its own container."
    )
