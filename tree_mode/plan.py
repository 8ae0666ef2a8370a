"""The fast path: check that objects still have a known layout, without walking them.

A plan gathers everything that can be reached into one list, the pool, a level at a time. Each
check then compares one selection of the pool with what is expected, as whole lists, so that next
to no bytecode runs for each node. A plan holds classes and static values only.
"""

import operator
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

from tree_mode import flax_adapter, kinds, statics, walk
from tree_mode.layout import ARRAYS, NUMBERS, PLAIN, Entry, Flat, Layout
from tree_mode.picking import Picker, picker

_MODULES, _DICTS, _NUMBERED_DICTS, _SEQUENCES, _VARIABLES, _OTHERS = range(6)


def _group(entry: Entry) -> int:
    if entry.kind is kinds.MODULE:
        return _MODULES
    if entry.kind is kinds.VARIABLE:
        return _VARIABLES
    if entry.cls is dict and statics.TEXT_LIKE.issuperset(map(type, entry.keys)):
        return _DICTS
    if entry.cls is dict and {int}.issuperset(map(type, entry.keys)):
        return _NUMBERED_DICTS
    return _SEQUENCES if entry.cls in (list, tuple) else _OTHERS


class _Step(NamedTuple):
    """Adds the children of some objects of one group to the pool."""

    group: int
    pick: Picker
    types: list[type]
    sizes: list[int]
    keys: list[Any]
    """The keys of all dicts in a row, or for `_OTHERS` each object's kind."""


class _Shape:
    """The part of a plan that does not depend on static values."""

    def __init__(self, flat: Flat) -> None:
        layout = flat.layout
        self._flat: Flat | None = flat
        self.steps: list[_Step] = []
        self._at: dict[int, int] = {}  # slot -> position in the pool
        self._repeats: list[tuple[int, int]] = []
        self._records: list[int] = []
        self._states: list[int] = []
        self._size = 0
        self._queue: list[int] = []
        self._signature: list[Any] = []
        self._place(layout.roots)
        last: list[int] = []
        while self._queue:
            level, self._queue = self._queue, []
            groups: dict[int, list[int]] = defaultdict(list)
            for index in level:
                entry = layout.entries[index]
                group, child = _group(entry), entry.slots[0] if entry.slots else -1
                is_final = group == _VARIABLES and layout.entries[max(child, 0)].kind is kinds.LEAF
                (last if is_final and child >= 0 else groups[group]).append(index)
            for group, members in groups.items():
                self._add_step(flat, group, members)
        if last:
            self._add_step(flat, _VARIABLES, last)
        at = self._at
        self.pick_objects = picker([at[index] for index in range(len(layout.entries))])
        self.pick_leaves = picker([at[index] for index in layout.leaves])
        static_positions = [at[~number] for number in range(len(layout.statics))]
        self.pick_statics = picker(static_positions + self._records)
        self.pick_states = picker(self._states)
        unique = [(at[i], layout.entries[i].kind is kinds.VARIABLE) for i in layout.identities]
        self.pick_variables = picker([position for position, is_plain in unique if is_plain])
        self.pick_containers = picker([position for position, is_plain in unique if not is_plain])
        self._distinct_metadata: list[Any] = []
        self._last_metadata: list[Any] = []
        self.pick_firsts = picker([first for first, _ in self._repeats])
        self.pick_repeats = picker([again for _, again in self._repeats])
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

    def _add_step(self, flat: Flat, group: int, members: list[int]) -> None:
        entries = [flat.layout.entries[index] for index in members]
        sizes, keys = [], list[Any]()
        for index, entry in zip(members, entries, strict=True):
            start = self._size
            if group == _MODULES:
                names = list(vars(flat.objects[index]))
                keys += names
                self._place_attributes(entry, names)
            else:
                keys += entry.order if entry.cls is dict and group != _OTHERS else ()
                keys += [entry.kind] if group == _OTHERS else ()
                self._place(entry.ordered_slots)
            sizes.append(self._size - start)
        positions, types = [self._at[index] for index in members], [e.cls for e in entries]
        self.steps.append(_Step(group, picker(positions), types, sizes, keys))
        self._signature.append((group, positions, types, sizes, keys))

    def _place_attributes(self, entry: Entry, names: list[Any]) -> None:
        slots = dict(zip(entry.keys, entry.slots, strict=True))
        for name in names:
            if name in slots:
                self._place((slots[name],))
            else:
                is_state = name == flax_adapter.STATE_KEY
                (self._states if is_state else self._records).append(self._size)
                self._size += 1

    def _leaf_checks(self, flat: Flat) -> list[tuple[Picker, set[type]]]:
        """For the leaves of each context, the types that are known to be leaves there."""
        by_context = defaultdict(list)
        for index in flat.layout.leaves:
            context = flat.layout.entries[index].context
            by_context[context & (ARRAYS | NUMBERS | PLAIN)].append(index)
        self._signature.append(dict(by_context))
        checks = []
        for context, members in by_context.items():
            allowed = {type(flat.objects[index]) for index in members}
            allowed |= walk.array_types if context & ARRAYS else set()
            allowed |= walk.NUMBER_TYPES if context & NUMBERS else set()
            checks.append((picker([self._at[index] for index in members]), allowed))
        return checks

    def gather(self, roots: Sequence[Any]) -> "_View | None":
        """None unless the objects have this shape."""
        pool = list(roots)
        extras: list[Any] = []
        metadata: list[Any] = []
        for group, pick, types, sizes, keys in self.steps:
            members = pick(pool)
            if list(map(type, members)) != types:
                return None
            if group == _VARIABLES:
                pool += flax_adapter.raw_values(members)
                metadata += flax_adapter.metadata_views(members)
            elif group == _OTHERS:
                for kind, member, size in zip(keys, members, sizes, strict=True):
                    aux, children = kind.peek(member)
                    if len(children) != size:
                        return None
                    extras.append(aux)
                    pool += children
            else:
                if group == _MODULES:
                    members = [module.__dict__ for module in members]
                if list(map(len, members)) != sizes:
                    return None
                if group != _SEQUENCES:
                    found: list[Any] = reduce(iadd, members, [])
                    if found != keys:
                        return None
                    if group == _NUMBERED_DICTS:
                        extras += found  # their types count too, since 1 == 1.0 == True
                reduce(iadd, members if group == _SEQUENCES else map(dict.values, members), pool)
        for pick, allowed in self.leaf_checks:
            if not allowed.issuperset(map(type, pick(pool))):
                return None
        if not self._are_distinct(pool, metadata):
            return None
        if self._repeats and not kinds.identical(self.pick_firsts(pool), self.pick_repeats(pool)):
            return None
        values = [*self.pick_statics(pool), *extras]
        flags = flax_adapter.module_flags(self.pick_states(pool))
        return _View(pool, values, list(map(type, values)), flags, metadata)

    def _are_distinct(self, pool: list[Any], metadata: list[Any]) -> bool:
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


def _distinct(objects: Sequence[Any]) -> bool:
    return len(set(map(id, objects))) == len(objects)


class _View(NamedTuple):
    """The pool of one call, and everything static in it."""

    pool: list[Any]
    values: list[Any]
    types: list[type]
    flags: list[Any]
    metadata: list[dict[str, Any]]


def _equality_suffices(value: Any) -> bool:
    """Whether an equal value of the same type is sure to have the same fingerprint."""
    if type(value) in statics.ATOMS:
        return True
    if type(value) is tuple:
        return not value
    if isinstance(value, float):
        return value != 0 and value == value
    return statics.is_opaque(value)


class _Exact:
    """Expected values that `==` cannot vouch for."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.prints = list(map(statics.fingerprint, values))
        # No value is identical to `self`, so what can change in place is always looked into.
        self.frozen = [value if statics.is_frozen(value) else self for value in values]

    def matches(self, values: Sequence[Any]) -> bool:
        if all(map(operator.is_, values, self.frozen)):
            return True
        return all(
            value is frozen or statics.fingerprint(value) == expected
            for value, frozen, expected in zip(values, self.frozen, self.prints, strict=True)
        )


class _Variant:
    """The static values that go with one layout of a shape, such as those after `eval()`."""

    def __init__(self, view: _View, layout: Layout) -> None:
        self.layout, self.types, self.flags = layout, view.types, view.flags
        is_easy = list(map(_equality_suffices, view.values))
        self.pick_easy = picker([at for at, easy in enumerate(is_easy) if easy])
        self.pick_hard = picker([at for at, easy in enumerate(is_easy) if not easy])
        self.easy = self.pick_easy(view.values)
        self.metadata = list(map(statics.copy_containers, view.metadata))
        hard_items = [
            (at, key)
            for at, items in enumerate(view.metadata)
            for key, value in items.items()
            if key not in flax_adapter.FLAG_METADATA and (type(value) is not tuple or value)
        ]
        self.pick_annotated = picker([at for at, _ in hard_items])
        self.hard_keys = [key for _, key in hard_items]
        self.hard = _Exact(self._hard_values(view))

    def _hard_values(self, view: _View) -> list[Any]:
        annotations = map(operator.getitem, self.pick_annotated(view.metadata), self.hard_keys)
        return [*self.pick_hard(view.values), *annotations]

    def matches(self, view: _View) -> bool:
        try:
            return (
                view.types == self.types
                and self.pick_easy(view.values) == self.easy
                and view.flags == self.flags
                and view.metadata == self.metadata
                and self.hard.matches(self._hard_values(view))
            )
        except (TypeError, ValueError):  # an `==` that gives no bool
            return False


class Planner:
    """Takes apart the arguments of one function, called in one way. Safe to share by threads."""

    SHAPES, VARIANTS = 8, 64

    def __init__(self, names: Sequence[str], contexts: Sequence[int], walks_first: int = 0) -> None:
        """`walks_first` calls go unplanned, for functions that are mostly called only once."""
        self.names, self.contexts, self._walks_first = names, contexts, walks_first
        self._plans: list[tuple[_Shape, list[_Variant]]] = []
        self._lock = threading.Lock()

    def flatten(self, roots: Sequence[Any]) -> Flat:
        for shape, variants in self._plans:
            if view := shape.gather(roots):
                for variant in variants:
                    if variant.matches(view):
                        pool = view.pool
                        return Flat(
                            variant.layout, shape.pick_objects(pool), shape.pick_leaves(pool)
                        )
        flat = walk.walk(roots, self.names, self.contexts)
        if self._walks_first > 0:
            self._walks_first -= 1
            return flat
        with self._lock:
            return flat._replace(layout=self._learn(roots, flat))

    def _learn(self, roots: Sequence[Any], flat: Flat) -> Layout:
        """Plan for these objects. Returns an equal layout, one from earlier if there is one."""
        known = (variant.layout for _, variants in self._plans for variant in variants)
        layout = next(
            (old for old in known if hash(old) == hash(flat.layout) and old == flat.layout),
            flat.layout,
        )
        shape, variants, others = _Shape(flat), list[_Variant](), []
        for old, old_variants in self._plans:
            if old.signature == shape.signature:
                variants = old_variants
                for (_, allowed), (_, earlier) in zip(
                    shape.leaf_checks, old.leaf_checks, strict=True
                ):
                    allowed |= earlier
            else:
                others.append((old, old_variants))
        if view := shape.gather(roots):  # not so for a pytree whose flatten is erratic
            if not any(variant.matches(view) for variant in variants):
                variants = [_Variant(view, layout), *variants][: self.VARIANTS]
            self._plans = [(shape, variants), *others][: self.SHAPES]
        return layout
