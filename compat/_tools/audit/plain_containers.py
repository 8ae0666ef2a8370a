"""Where it matters that Flax copies plain containers, and sorts their keys, and `compat` not."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import jax

from compat._core.boundary import Outcome
from compat._core.by_value import Copying, is_shared
from compat._tools.audit.journal import Observation
from compat._tools.codes import Code
from compat._tools.flax_options import PLAIN_CONTAINER
from compat_engine.changes.changes import Changes
from compat_engine.objects.layout import Flat, Layout
from compat_engine.objects.walk import walk

_FIX = "wrap the function in compat.with_jax_containers, as migrate does"


class Seen(NamedTuple):
    written: list[int]
    """The arguments whose copies were written to."""
    unsorted: tuple[str, ...]


def see(changes: Changes, after: Flat, copying: Copying) -> Seen:
    pairs = zip(copying.arguments, copying.copies, strict=True)
    written = {id(argument) for argument, copy in pairs if _differ(argument, copy)}
    given = after.objects[: len(changes.before.entries)]
    return Seen(
        [index for index, obj in enumerate(given) if id(obj) in written],
        (*_unsorted(changes.before), *_unsorted(walk([copying.result], ["result"]).layout)),
    )


def find(transform: str, outcome: Outcome) -> Iterator[Observation]:
    layout = outcome.changes.before
    dropped = f"Flax's {transform} drops a write to {PLAIN_CONTAINER}, and compat keeps it"
    ordered = f"Flax rebuilds {PLAIN_CONTAINER} with sorted keys, and compat keeps the order"
    for written, unsorted in outcome.notes:
        for index in written:
            if not _is_copied_anyway(transform, outcome, index):
                yield Observation(Code.DROPPED_WRITE, "tree", (layout.name(index),), _FIX, dropped)
        if unsorted:
            yield Observation(Code.DICT_ORDER, "tree", unsorted, _FIX, ordered)


def _is_copied_anyway(transform: str, outcome: Outcome, index: int) -> bool:
    """`compat` too gives the function copies of a loop's carry, and of what is sliced."""
    if transform in ("scan", "vmap") and (prefixes := outcome.prefixes):
        specs = [prefixes.specs[leaf] for leaf in outcome.changes.before.leaves_below(index)]
        return bool(specs) and None not in specs
    return transform in ("while_loop", "fori_loop")


def _differ(original: object, copy: object) -> bool:
    (old, was), (new, now) = (jax.tree.flatten(tree, is_shared) for tree in (original, copy))
    return not (operator.eq(was, now) and all(map(operator.is_, old, new)))


def _unsorted(layout: Layout) -> Iterator[str]:
    for index in layout.plain_containers(*layout.roots):
        entry = layout.entries[index]
        if entry.cls is dict and entry.order != entry.keys and not layout.is_in_state(index):
            yield layout.name(index)
