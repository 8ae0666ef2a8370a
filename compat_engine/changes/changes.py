"""What a function did to its arguments, and what it returned, as a layout and new leaves."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from compat_engine.changes.destinations import Destinations
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Layout, Slot


@dataclasses.dataclass(eq=False)
class Changes:
    """Holds no arrays. They travel beside it: first those of `writes`, then of `new_leaves`."""

    before: Layout
    after: Layout
    """`before` with the edits made, and then the new objects. Its last root is the result."""
    writes: tuple[int, ...] = ()
    """The leaves of `before` that have a new value."""
    renewed: frozenset[int] = frozenset()
    """Containers that gave way to a new one of the same shape."""
    edits: dict[int, list[object]] = dataclasses.field(default_factory=dict)
    """The entries whose structure changed, each with the keys that lead somewhere new."""

    @functools.cached_property
    def destinations(self) -> Destinations:
        return Destinations(self.before, self.after, self.writes, self.renewed, self.edits.keys())

    @property
    def result(self) -> Slot:
        return self.after.roots[-1]

    @functools.cached_property
    def new_leaves(self) -> list[int]:
        return self.after.leaves[len(self.before.leaves) :]

    @property
    def outputs(self) -> list[int]:
        """The entry of each array that travels with these changes."""
        return [*self.writes, *self.new_leaves]

    def shape(self) -> Hashable:
        """All but the writes. Equal shapes can stand in for each other."""
        after, before = self.after, self.before
        changed = (*self.edits, *range(len(before.entries), len(after.entries)))
        return (
            self.result,
            tuple((index, after.entries[index].skeleton()) for index in changed),
            tuple(map(statics.fingerprint, after.statics[len(before.statics) :])),
        )

    def edited_keys(self, index: int) -> Iterator["EditedKey"]:
        old, new = self.before.entries[index], self.after.entries[index]
        was = dict(zip(old.keys, old.slots, strict=True))
        now = dict(zip(new.keys, new.slots, strict=True))
        owner = self.before.name(index)
        for key in (*self.edits[index], *(key for key in was if key not in now)):
            step = "" if old.kind in kinds.VARIABLES else self.before.step(index, key)
            yield EditedKey(owner + step, was.get(key), now.get(key))

    def edit_descriptions(self, index: int) -> list[str]:
        is_variable = self.before.entries[index].kind in kinds.VARIABLES
        lines = [
            f"`{key.name}` "
            + ("got a value of another structure" if is_variable else f"was {key.verb}")
            for key in self.edited_keys(index)
        ]
        what = "metadata" if is_variable else "type, order or contents"
        return lines or [f"`{self.before.name(index)}` changed its {what}"]


class EditedKey(NamedTuple):
    name: str
    old: Slot | None
    new: Slot | None

    @property
    def verb(self) -> str:
        return "added" if self.old is None else "deleted" if self.new is None else "replaced"
