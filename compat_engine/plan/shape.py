"""The half of a plan that checks structure.

It gathers everything that can be reached into one list, the pool, a level at a time. Each check
then compares one selection of the pool with what is expected, as whole lists, so that next to no
bytecode runs for each node.
"""

import enum
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds, statics, walk
from compat_engine.objects.layout import ARRAYS, NUMBERS, Context, Entry, Flat
from compat_engine.plan import native
from compat_engine.plan.picking import Picker, picker


class _Group(enum.Enum):
    """Objects whose children can be gathered in the same way."""

    MODULES = enum.auto()
    DICTS = enum.auto()
    NUMBERED_DICTS = enum.auto()
    SEQUENCES = enum.auto()
    VARIABLES = enum.auto()
    OTHERS = enum.auto()


# Reading a member off its class is slow before Python 3.12, and `gather` runs on every call.
_MODULES, _DICTS, _NUMBERED_DICTS, _SEQUENCES, _VARIABLES, _OTHERS = _Group


def _group(entry: Entry) -> _Group:
    if entry.kind is kinds.MODULE:
        return _MODULES
    if entry.kind is kinds.VARIABLE:
        return _VARIABLES
    if entry.cls is dict and statics.TEXT_LIKE.issuperset(map(type, entry.keys)):
        return _DICTS
    if entry.cls is dict and {int}.issuperset(map(type, entry.keys)):
        return _NUMBERED_DICTS
    return _SEQUENCES if entry.cls in (list, tuple) else _OTHERS


def leaf_types(flat: Flat) -> dict[Context, set[type]]:
    """For each context, the types that are known to be leaves there."""
    found: dict[Context, set[type]] = defaultdict(set)
    for index in flat.layout.leaves:
        found[flat.layout.entries[index].context & walk.LEAF_FLAGS].add(type(flat.objects[index]))
    for context, allowed in found.items():
        allowed |= walk.array_types if context & ARRAYS else set()
        allowed |= walk.NUMBER_TYPES if context & NUMBERS else set()
    return found


class _Level(NamedTuple):
    """Adds the children of some objects of one group to the pool."""

    group: _Group
    pick: Picker
    types: list[type]
    sizes: list[int]
    keys: list[Any]
    """The keys of all dicts in a row, or for `_OTHERS` each object's kind."""


class Shape:
    """The part of a plan that does not depend on static values."""

    def __init__(self, flat: Flat) -> None:
        layout = flat.layout
        self._flat: Flat | None = flat
        self.levels: list[_Level] = []
        self._at: dict[int, int] = {}  # slot -> position in the pool
        self._repeats: list[tuple[int, int]] = []
        self._records: list[int] = []
        self._states: list[int] = []
        self._size = 0
        self._queue: list[int] = []
        self._signature: list[object] = []
        self._place(layout.roots)
        last: list[int] = []
        while self._queue:
            level, self._queue = self._queue, []
            groups: dict[_Group, list[int]] = defaultdict(list)
            for index in level:
                entry = layout.entries[index]
                group, child = _group(entry), entry.slots[0] if entry.slots else -1
                is_final = group is _VARIABLES and layout.entries[max(child, 0)].kind is kinds.LEAF
                (last if is_final and child >= 0 else groups[group]).append(index)
            for group, members in groups.items():
                self._add_level(flat, group, members)
        if last:
            self._add_level(flat, _VARIABLES, last)
        at = self._at
        self.pick_objects = picker([at[index] for index in range(len(layout.entries))])
        self.pick_leaves = picker([at[index] for index in layout.leaves])
        static_positions = [at[~number] for number in range(len(layout.statics))]
        self.pick_statics = picker(static_positions + self._records)
        self.pick_states = picker(self._states)
        unique = [(at[i], layout.entries[i].kind is kinds.VARIABLE) for i in layout.identities]
        self.pick_variables = picker([position for position, is_plain in unique if is_plain])
        self.pick_containers = picker([position for position, is_plain in unique if not is_plain])
        self._distinct_metadata: list[object] = []
        self._last_metadata: list[object] = []
        self.pick_firsts = picker([first for first, _ in self._repeats])
        self.pick_repeats = picker([again for _, again in self._repeats])
        self.leaf_types = leaf_types(flat)
        self.leaf_checks = self._leaf_checks(flat)
        self.signature = (self._signature, at, self._repeats, layout.identities, layout.leaves)
        self._flat = None

    def _place(self, slots: Sequence[int]) -> None:
        assert self._flat is not None
        entries = self._flat.layout.entries
        for slot in slots:
            if slot in self._at:
                self._repeats.append((self._at[slot], self._size))
            else:
                self._at[slot] = self._size
                if slot >= 0 and entries[slot].kind is not kinds.LEAF:
                    self._queue.append(slot)
            self._size += 1

    def _add_level(self, flat: Flat, group: _Group, members: list[int]) -> None:
        entries = [flat.layout.entries[index] for index in members]
        sizes, keys = [], list[Any]()
        for index, entry in zip(members, entries, strict=True):
            start, obj = self._size, flat.objects[index]
            if group is _MODULES:
                names = list(vars(obj))
                keys += names
                self._place_attributes(entry, names)
            else:
                keys += obj if entry.cls is dict and group is not _OTHERS else ()
                keys += [entry.kind] if group is _OTHERS else ()
                self._place(entry.slots_in(obj))
            sizes.append(self._size - start)
        positions, types = [self._at[index] for index in members], [e.cls for e in entries]
        self.levels.append(_Level(group, picker(positions), types, sizes, keys))
        self._signature.append((group, positions, types, sizes, keys))

    def _place_attributes(self, entry: Entry, names: list[object]) -> None:
        slots = dict(zip(entry.keys, entry.slots, strict=True))
        for name in names:
            if name in slots:
                self._place((slots[name],))
            else:
                is_state = name == flax_adapter.STATE_KEY
                (self._states if is_state else self._records).append(self._size)
                self._size += 1

    def _leaf_checks(self, flat: Flat) -> list[tuple[Picker, set[type]]]:
        by_context = defaultdict(list)
        for index in flat.layout.leaves:
            by_context[flat.layout.entries[index].context & walk.LEAF_FLAGS].append(index)
        self._signature.append(dict(by_context))
        return [
            (picker([self._at[index] for index in members]), self.leaf_types[context])
            for context, members in by_context.items()
        ]

    def gather(self, roots: Sequence[object]) -> "View | None":
        """None unless the objects have this shape."""
        pool = list(roots)
        extras: list[object] = []
        metadata: list[Any] = []
        for group, pick, types, sizes, keys in self.levels:
            members = pick(pool)
            if list(map(type, members)) != types:
                return None
            if group is _VARIABLES:
                pool += flax_adapter.raw_values(members)
                metadata += flax_adapter.metadata_views(members)
            elif group is _OTHERS:
                for kind, member, size in zip(keys, members, sizes, strict=True):
                    aux, children = kind.peek(member)
                    if len(children) != size:
                        return None
                    extras.append(aux)
                    pool += children
            else:
                if group is _MODULES:
                    members = [module.__dict__ for module in members]
                if list(map(len, members)) != sizes:
                    return None
                if group is not _SEQUENCES:
                    found: list[object] = reduce(iadd, members, [])
                    if found != keys:
                        return None
                    if group is _NUMBERED_DICTS:
                        extras += found  # their types count too, since 1 == 1.0 == True
                reduce(iadd, members if group is _SEQUENCES else map(dict.values, members), pool)
        for pick, allowed in self.leaf_checks:
            if not allowed.issuperset(map(type, pick(pool))):
                return None
        if not self._are_distinct(pool, metadata):
            return None
        if self._repeats and not kinds.identical(self.pick_firsts(pool), self.pick_repeats(pool)):
            return None
        values = [*self.pick_statics(pool), *extras]
        flags = flax_adapter.module_flags(self.pick_states(pool))
        return View(pool, values, list(map(type, values)), flags, metadata)

    def parts(self, view: "View") -> tuple[Sequence[object], Sequence[object], Sequence[object]]:
        """The objects, the leaves and the static values."""
        return self.pick_objects(view.pool), self.pick_leaves(view.pool), view.values

    def _are_distinct(self, pool: list[object], metadata: list[object]) -> bool:
        """Whether no new alias has appeared."""
        # Variables with different metadata dicts are different, and `is` is cheaper than `id`.
        if not kinds.identical(metadata, self._distinct_metadata):
            if not _distinct(self.pick_variables(pool)):
                return False
            # Remembering pays only for objects that come again.
            if kinds.identical(metadata[:1], self._last_metadata) and _distinct(metadata):
                self._distinct_metadata = metadata
            self._last_metadata = metadata[:1]
        return _distinct(self.pick_containers(pool))


def _distinct(objects: Sequence[object], /) -> bool:
    return len(objects) < 2 or len(set(map(id, objects))) == len(objects)


distinct = native.extension.distinct if native.IS_IN_USE else _distinct


class View(NamedTuple):
    """The pool of one call, and everything static in it."""

    pool: list[object]
    values: list[Any]
    types: list[type]
    flags: list[object]
    metadata: list[dict[str, object]]
