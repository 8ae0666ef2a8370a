"""Comparing the objects after a function has run with their layout before."""

import dataclasses
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import jax

from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.changes.snapshot import Snapshot, same_metadata
from compat_engine.errors import ControlFlowError
from compat_engine.objects import kinds, statics, walk
from compat_engine.objects.layout import ARGUMENT, OWNED, Entry, Flat, Layout, Place, Slot


class Carried(NamedTuple):
    """What a loop step returned for the root that is its carry."""

    root: int
    value: object
    fresh_variables: bool
    """Whether a Variable outside modules and `State` may give way to a new one."""


@dataclasses.dataclass
class _Match:
    """The differences between an old value and a new one of the same shape."""

    writes: dict[int, object] = dataclasses.field(default_factory=dict)
    renewed: dict[int, object] = dataclasses.field(default_factory=dict)
    failed_at: Place | None = None


class _Collector:
    def __init__(
        self,
        snapshot: Snapshot,
        touched: list[int],
        by_value: Set[int],
        renew: bool,
        is_captured: Callable[[object], bool],
    ) -> None:
        self.before, self.inner, *_ = snapshot.flat
        self.renew, self.is_captured, self.found = renew, is_captured, _Match()
        self.touched, self.by_value = set(touched), by_value
        for index in touched:  # a whole is touched if a part of it is
            while self._is_part(index) and (parent := self.before.places[index].parent) >= 0:
                if index in by_value and parent not in by_value:
                    break
                self.touched.add(index := parent)
        self.repeated = {index for index, _ in self.before.repeats}
        self.walker = walk.Walker(self.before.copy(), list(self.inner), unwrap_refs=True)
        unique = self.before.identities + _refs(snapshot.flat)
        self.walker.known = {id(self.inner[index]): index for index in unique}
        self.edits: dict[int, list[object]] = {}

    def _is_part(self, index: int) -> bool:
        """Whether a change to the container counts only through what holds it."""
        entry = self.before.entries[index]
        return index in self.by_value or (bool(entry.context & OWNED) and not entry.kind.is_node)

    def collect(self, result: object, carried: Carried | None) -> Changes:
        if carried:
            self._match_carry(carried)
        self.walker.add_root(result, ARGUMENT, "result")
        for index in sorted(self.touched):
            if not self._is_part(index):
                self._compare(index)
        writes = tuple(sorted(self.found.writes))
        after = self.walker.layout
        return Changes(self.before, after, writes, frozenset(self.found.renewed), self.edits)

    def renewal_is_ambiguous(self) -> bool:
        """Whether the old or the new container of a renewal is also reached in another way."""
        renewed = self.found.renewed
        later = self.walker.layout.repeats[len(self.before.repeats) :]
        news = [id(obj) for i, obj in renewed.items() if self.before.entries[i].has_identity()]
        return (
            any(index in renewed for index, _ in later)
            or len(set(news)) < len(news)
            or any(new in self.walker.known for new in news)
        )

    def _compare(self, index: int) -> None:
        old, obj = self.before.entries[index], self.inner[index]
        if old.kind is kinds.VARIABLE and self._is_simple_write(old, obj):
            return
        new, values = walk.describe(obj, old.kind, old.context)
        was = dict(zip(old.keys, old.slots, strict=True))
        slots: list[Any] = []
        for key, value in zip(new.keys, values, strict=True):
            match = _Match()
            if key in was and (
                self._is_own_copy(was[key], value) or self._match(was[key], value, match)
            ):
                self.found.writes.update(match.writes)
                self.found.renewed.update(match.renewed)
                slots.append(was[key])
            else:
                slots.append(None)
        moved = [at for at, slot in enumerate(slots) if slot is None]
        if moved or not _same_shape(old, new) or _is_reordered(old, new):
            self.walker.layout.entries[index] = new
            contexts = new.child_contexts()
            for at in moved:
                slots[at] = self.walker.add(values[at], contexts[at], index, at)
            walk.set_slots(new, slots)
            self.edits[index] = [new.keys[at] for at in moved]
            for at, slot in enumerate(slots):  # positions shift when keys come and go
                if slot >= 0 and self.walker.layout.places[slot].parent == index:
                    self.walker.layout.places[slot] = Place(index, at)

    def _is_own_copy(self, slot: Slot, value: object) -> bool:
        """Whether plain data is still in its place. What was written into it does not count."""
        return slot >= 0 and self.before.entries[slot].is_copy and value is self.inner[slot]

    def _is_simple_write(self, old: Entry, variable: object) -> bool:
        """A shortcut for the usual case: one array in place of another."""
        value, slot = flax_adapter.raw_value(variable), old.slots[0]
        if slot < 0 or type(value) not in walk.array_types or value is self.inner[slot]:
            return False
        if self.before.entries[slot].kind is not kinds.LEAF or jax_adapter.is_ref(value):
            return False
        if not same_metadata(old, flax_adapter.metadata(variable)):
            return False
        self.found.writes[slot] = value
        return True

    def _match(self, slot: Slot, value: object, match: _Match, fresh: bool | None = None) -> bool:
        """Whether only leaves differ. `fresh` is None except in a carry, where it may be True."""
        if slot < 0:
            return statics.same(self.before.statics[~slot], value)
        old = self.before.entries[slot]
        if value is self.inner[slot] and not (slot in self.touched and self._is_part(slot)):
            return True
        if walk.classify(value, old.context) is not old.kind:
            return False
        if old.kind is kinds.LEAF:
            match.writes[slot] = value
            return not jax_adapter.is_ref(value)
        if old.is_editable():
            if not self._may_renew(slot, value, fresh):
                return False
            match.renewed[slot] = value
        new, values = walk.describe(value, old.kind, old.context)
        keeps_order = fresh is None and not (old.is_copy or old.context & OWNED)
        if not _same_shape(old, new) or (keeps_order and _is_reordered(old, new)):
            return False
        if fresh is not None and (old.kind is kinds.MODULE or old.cls is flax_adapter.nnx.State):
            fresh = old.kind is not kinds.MODULE
        for at, (child, item) in enumerate(zip(old.slots, values, strict=True)):
            if not self._match(child, item, match, fresh):
                match.failed_at = match.failed_at or Place(slot, at)
                return False
        return True

    def _may_renew(self, index: int, value: object, fresh: bool | None) -> bool:
        old = self.before.entries[index]
        if index in self.by_value:
            return True
        if index in self.touched or index in self.repeated:
            return False
        if fresh and self.before.is_in_state(index):
            return True
        if id(value) in self.walker.known:
            return False
        if fresh is None and old.kind in kinds.VARIABLES:
            return self.renew and self._is_like_for_like(index, value)
        if fresh is None:
            return not old.kind.is_node and (self.renew or not old.has_identity())
        return fresh or old.kind not in kinds.VARIABLES

    def _is_like_for_like(self, index: int, variable: object) -> bool:
        """Whether a Variable that the function made holds arrays of the old one's types."""
        types = [
            list(map(jax_adapter.describe, jax.tree.leaves(flax_adapter.raw_value(each))))
            for each in (self.inner[index], variable)
        ]
        return types[0] == types[1] and not self.is_captured(variable)

    def _match_carry(self, carried: Carried) -> None:
        slot = self.before.roots[carried.root]
        if self._match(slot, carried.value, self.found, carried.fresh_variables):
            nodes = [
                id(v)
                for i, v in self.found.renewed.items()
                if self.before.entries[i].kind.is_node and not self.before.is_in_state(i)
            ]
            if len(set(nodes)) == len(nodes):
                return
        name = self.before.name_at(*(self.found.failed_at or Place(-1, carried.root)))
        raise ControlFlowError(
            f"Carry references must be the same between iterations, but the step returned "
            f"something else for `{name}`. In a loop or a scan Variable identity must be "
            "preserved across iterations, and so must the containers' types and keys and all "
            "static values. Update each object in place and return it where it came in."
        )


def _refs(flat: Flat) -> list[int]:
    return [flat.layout.leaves[at] for at in jax_adapter.refs_among(flat.leaves)]


def _same_shape(old: Entry, new: Entry) -> bool:
    if old.cls is not new.cls or old.keys != new.keys:
        return False
    return old.kind.tag(old.aux, old.keys) == new.kind.tag(new.aux, new.keys)


def _is_reordered(old: Entry, new: Entry) -> bool:
    return old.visible_order() != new.visible_order()


def collect(
    snapshot: Snapshot,
    result: object,
    carried: Carried | None = None,
    is_captured: Callable[[object], bool] = lambda variable: False,
) -> tuple[Changes, Flat]:
    """The changes, and the objects of `after` as they are now with the arrays that travel.

    Plain data is the function's own. So is any plain container in the carry, which it hands on in
    its result.
    """
    layout, touched = snapshot.flat.layout, snapshot.touched()
    by_value = set(layout.copies)
    if carried:
        by_value.update(layout.plain_containers(layout.roots[carried.root]))
    for renew in (True, False):
        collector = _Collector(snapshot, touched, by_value, renew, is_captured)
        changes = collector.collect(result, carried)
        if not collector.renewal_is_ambiguous():
            break
    objects = collector.walker.objects
    for index, value in collector.found.writes.items():
        objects[index] = value
    return changes, Flat(changes.after, objects, [objects[index] for index in changes.outputs])


def no_changes(layout: Layout) -> Changes:
    """For a function that never ran."""
    walker = walk.Walker(layout.copy(), [])
    walker.add_root(None, ARGUMENT, "result")
    return Changes(layout, walker.layout)
