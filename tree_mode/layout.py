"""A layout: everything about some objects except their arrays, as one flat table."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tree_mode import flax_adapter, kinds, statics

Slot = int
"""Points at an entry, or if negative at the static value `statics[~slot]`."""

# A context is a set of flags that says how the values in some place are read.
ARRAYS = 1
"""Arrays are leaves. Tracers always are."""
NUMBERS = 2
"""Python numbers are leaves."""
PLAIN = 4
"""Outside any module or Variable: as in JAX, whatever is no pytree node is a leaf."""
SHARED = 8
"""Lists and dicts have an identity, so that two references to one stay that way."""
OWNED = 16
"""Part of a Variable's value, which is replaced as a whole and never edited in place."""

ARGUMENT = ARRAYS | NUMBERS | PLAIN
ATTRIBUTE = ARRAYS | SHARED
VALUE = ARRAYS | NUMBERS | OWNED
STATIC = SHARED


def has_identity(kind: kinds.Kind, context: int) -> bool:
    return kind.is_node or (kind.mutable and bool(context & SHARED))


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    """One object. `keys` and `slots` are sorted by key; `order` has the object's own order."""

    kind: kinds.Kind
    cls: type
    aux: Any
    context: int
    keys: tuple[Any, ...] = ()
    slots: Sequence[Slot] = ()
    order: tuple[Any, ...] = ()
    ordered_slots: Sequence[Slot] = ()

    def skeleton(self) -> Hashable:
        if self.kind is kinds.LEAF:
            return None
        keys = statics.fingerprint(self.keys) if self.kind is kinds.DICT else self.keys
        return self.cls, keys, tuple(self.slots), self.kind.tag(self.aux, self.keys)

    def visible_order(self) -> tuple[Any, ...] | None:
        """Cloning a module sorts its attributes, which must not cost a trace; a mapping's count."""
        is_mapping = self.kind in (kinds.DICT, kinds.MODULE) and issubclass(self.cls, Mapping)
        # Flax itself sorts the dicts in a Variable's value.
        return (
            self.order if is_mapping and (self.kind.is_node or not self.context & OWNED) else None
        )

    def child_contexts(self) -> list[int]:
        """The context of each child, in the order of `keys`."""
        kind, context = self.kind, self.context
        if kind is kinds.MODULE:
            data = flax_adapter.data_names(self.aux, self.keys)
            return [ATTRIBUTE | NUMBERS if key in data else ATTRIBUTE for key in self.keys]
        if kind.is_node:
            return [VALUE if key == "value" else ARRAYS | OWNED for key in self.keys]
        if kind is kinds.RECORD:
            context &= SHARED | OWNED
        elif kind is kinds.PYTREE:  # unflatten may copy its children, so they are filled first
            context &= ~SHARED
        elif kind.indirect:
            context = context & OWNED | ARRAYS
        return [context] * len(self.keys)

    def has_identity(self) -> bool:
        return has_identity(self.kind, self.context)

    def is_editable(self) -> bool:
        """Whether a change to the object is made in place."""
        if self.kind.is_node:
            return True
        return (self.kind.mutable or self.kind is kinds.PYTREE) and not self.context & OWNED


@functools.cache
def leaf_entry(context: int) -> Entry:
    return Entry(kinds.LEAF, object, None, context)


class Place(NamedTuple):
    """Where a reference is held: in an entry, or among the roots if `parent` is negative."""

    parent: int
    position: int


@dataclasses.dataclass(eq=False)
class Layout:
    """Entries are in depth-first order, so a child comes after its first parent."""

    roots: list[Slot] = dataclasses.field(default_factory=list)
    names: list[str] = dataclasses.field(default_factory=list)
    entries: list[Entry] = dataclasses.field(default_factory=list)
    places: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    statics: list[Any] = dataclasses.field(default_factory=list)
    leaves: list[int] = dataclasses.field(default_factory=list)
    repeats: list[tuple[int, Place]] = dataclasses.field(default_factory=list)
    """Each later reference to an entry."""

    def copy(self) -> "Layout":
        return Layout(*(list(getattr(self, field.name)) for field in dataclasses.fields(self)))

    @functools.cached_property
    def skeleton(self) -> Hashable:
        """Equal for layouts whose leaves correspond, even if their dicts are ordered otherwise."""
        entries = tuple(entry.skeleton() for entry in self.entries)
        return tuple(self.roots), entries, tuple(map(statics.fingerprint, self.statics))

    @functools.cached_property
    def _key(self) -> Hashable:
        return self.skeleton, tuple(entry.visible_order() for entry in self.entries)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    @functools.cached_property
    def leaf_numbers(self) -> dict[int, int]:
        """For a leaf's entry, its position in the flat list of arrays."""
        return {index: number for number, index in enumerate(self.leaves)}

    @functools.cached_property
    def callables(self) -> list[Any]:
        """The static values that can be called, and so can reach objects that no walk sees."""
        found = {id(value): value for value in filter(callable, self.statics)}
        return [value for value in found.values() if not isinstance(value, type)]

    @functools.cached_property
    def identities(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.has_identity()]

    def children(self, index: int, objects: Sequence[Any]) -> list[Any]:
        """An entry's children in its own order, taken from a list of objects by entry."""
        values = self.statics
        slots = self.entries[index].ordered_slots
        return [objects[slot] if slot >= 0 else values[~slot] for slot in slots]

    def value(self, slot: Slot, objects: Sequence[Any]) -> Any:
        return objects[slot] if slot >= 0 else self.statics[~slot]

    def below(self, *slots: Slot) -> Iterator[int]:
        """Every entry that can be reached from these slots, once."""
        stack, seen = list(reversed(slots)), set()
        while stack:
            if (index := stack.pop()) >= 0 and index not in seen:
                seen.add(index)
                yield index
                stack.extend(reversed(self.entries[index].slots))

    def leaves_below(self, *slots: Slot) -> list[int]:
        return [index for index in self.below(*slots) if self.entries[index].kind is kinds.LEAF]

    def outermost_nodes(self, slot: Slot) -> Iterator[int]:
        """The modules and Variables that plain containers lead to from the slot, in order."""
        stack = [slot]
        while stack:
            if (index := stack.pop()) < 0:
                continue
            if self.entries[index].kind.is_node:
                yield index
            else:
                stack.extend(reversed(self.entries[index].slots))

    def plain_containers(self, *slots: Slot) -> Iterator[int]:
        """The containers that are reached from the slots without entering a module or Variable."""
        stack = list(slots)
        while stack:
            if (index := stack.pop()) >= 0:
                entry = self.entries[index]
                if not (entry.kind.is_node or entry.kind is kinds.LEAF) and entry.context & PLAIN:
                    yield index
                    stack += entry.slots

    def is_in_state(self, index: int) -> bool:
        """Whether a `State`, and no module, holds the entry."""
        while (index := self.places[index][0]) >= 0 and not self.entries[index].kind.is_node:
            if self.entries[index].cls is flax_adapter.nnx.State:
                return True
        return False

    def holder(self, index: int) -> int:
        """The Variable whose value includes the entry, or else the entry."""
        while self.entries[index].context & OWNED and not self.entries[index].kind.is_node:
            index = self.places[index][0]
        return index

    def name(self, index: int) -> str:
        """How the user would write it, such as `model.layers[0].kernel`."""
        return self.name_at(*self.places[self.holder(index)])

    def name_at(self, parent: int, position: int) -> str:
        steps = []
        while parent >= 0:
            steps.append(self.step(parent, self.entries[parent].keys[position]))
            parent, position = self.places[parent]
        return self.names[position] + "".join(reversed(steps))

    def step(self, index: int, key: Any) -> str:
        entry = self.entries[index]
        key = flax_adapter.path_key(entry.cls, key)
        is_field = entry.kind is kinds.PYTREE and not issubclass(entry.cls, Mapping)
        dotted = (entry.kind.dotted or is_field) and isinstance(key, str)
        return f".{key}" if dotted else f"[{key!r}]"


class Flat(NamedTuple):
    """Some objects, taken apart."""

    layout: Layout
    objects: Sequence[Any]
    """The object of each entry."""
    leaves: Sequence[Any]


def listing(lines: Iterable[str], limit: int = 12) -> str:
    """Lines for a message, indented, and cut short if there are many."""
    found = list(lines)
    rest = [f"... and {len(found) - limit} more"] if len(found) > limit else []
    return "".join(f"\n  {line}" for line in found[:limit] + rest) + "\n"


def first_difference(old: Layout, new: Layout) -> str:
    """For a message: where two layouts part."""
    for index, (was, now) in enumerate(zip(old.entries, new.entries, strict=False)):
        if was.cls is not now.cls or was.keys != now.keys:
            return f"`{new.name(index)}` has another structure"
        for at, (first, second) in enumerate(zip(was.slots, now.slots, strict=True)):
            if (first < 0) != (second < 0) or (
                first < 0 and not statics.same(old.statics[~first], new.statics[~second])
            ):
                return f"`{new.name_at(index, at)}` has another value"
        if was.kind in kinds.VARIABLES and was.skeleton() != now.skeleton():
            return f"`{new.name(index)}` has other metadata"
    return "they are other objects, or differ in number, sharing or static values"
