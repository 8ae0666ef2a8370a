"""A layout: everything about some objects except their arrays, as one flat table."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds, statics
from compat_engine.objects.recipes import Recipe

T = TypeVar("T")

Slot = int
"""Points at an entry, or if negative at the static value `statics[~slot]`."""

Context = int
"""Flags that say how the values in some place are read. An `IntFlag` would slow every walk."""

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
COPIED = 32
"""A container that holds no module or Variable is a value, as it is to JAX's transforms."""

ROOT = ARRAYS | NUMBERS | PLAIN
ARGUMENT = ROOT | COPIED
ATTRIBUTE = ARRAYS | SHARED
HIDDEN = ATTRIBUTE | COPIED
VALUE = ARRAYS | NUMBERS | OWNED
STATIC = SHARED


def has_identity(kind: kinds.Kind, context: Context) -> bool:
    is_shared = bool(context & SHARED) and (kind.indirect or not context & COPIED)
    return kind.is_node or (kind.mutable and is_shared)


class EntrySkeleton(NamedTuple):
    cls: type
    keys: Hashable
    slots: tuple[Slot, ...]
    tag: Hashable


class Skeleton(NamedTuple):
    """A snapshot of a layout, with fingerprints in place of the values that may change."""

    roots: tuple[Slot, ...]
    entries: tuple[EntrySkeleton | None, ...]
    statics: tuple[Hashable, ...]


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    """One object. `keys` and `slots` are sorted by key; `order` has the object's own order."""

    kind: kinds.Kind
    cls: type
    aux: Any
    context: Context
    keys: tuple[Any, ...] = ()
    slots: Sequence[Slot] = ()
    order: tuple[object, ...] = ()
    ordered_slots: Sequence[Slot] = ()
    is_copy: bool = False
    """Plain data that crosses a transform. A write to it is not kept, and `order` is JAX's."""

    def skeleton(self) -> EntrySkeleton | None:
        if self.kind is kinds.LEAF:
            return None
        keys = statics.fingerprint(self.keys) if self.kind is kinds.DICT else self.keys
        fields = self.cls, keys, tuple(self.slots), self.kind.tag(self.aux, self.keys)
        return tuple.__new__(EntrySkeleton, fields)  # its own constructor would slow every walk

    def visible_order(self) -> tuple[object, ...] | None:
        """Cloning a module sorts its attributes, which must not cost a trace; a mapping's count."""
        is_mapping = self.kind in (kinds.DICT, kinds.MODULE) and issubclass(self.cls, Mapping)
        return self.order if is_mapping else None

    def slots_for(self, keys: Iterable[object]) -> list[Slot]:
        return list(map(dict(zip(self.keys, self.slots, strict=True)).__getitem__, keys))

    def slots_in(self, obj: Any) -> Sequence[Slot]:
        """In the order in which the object gives its children."""
        is_sorted = self.is_copy and self.kind is kinds.DICT
        return self.slots_for(obj) if is_sorted else self.ordered_slots

    def child_contexts(self) -> list[Context]:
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
            context &= ~(SHARED | COPIED if flax_adapter.is_state_leaf_class(self.cls) else SHARED)
        elif kind.indirect:
            context = context & OWNED | ARRAYS
        return [context] * len(self.keys)

    def aux_values(self) -> Iterable[object]:
        """The user's objects in metadata, a container's attributes or a pytree's auxiliary data."""
        if self.kind is kinds.PYTREE:
            return [self.aux.node_data()[1]]
        return self.aux.values() if type(self.aux) is dict else ()

    def has_identity(self) -> bool:
        return has_identity(self.kind, self.context)

    def is_state(self) -> bool:
        """Whether it is a Variable or an array: what has a path in a `State`, and a prefix."""
        return self.kind is kinds.LEAF or self.kind in kinds.VARIABLES

    def step(self, key: object) -> str:
        """How the user would write the way to a child."""
        key = flax_adapter.path_key(self.cls, key)
        is_field = self.kind is kinds.PYTREE and not issubclass(self.cls, Mapping)
        dotted = (self.kind.dotted or is_field) and isinstance(key, str)
        return f".{key}" if dotted else f"[{key!r}]"

    def noun(self) -> str:
        return "array" if self.kind is kinds.LEAF else self.cls.__name__

    def is_editable(self) -> bool:
        """Whether a change to the object is made in place."""
        if self.kind.is_node:
            return True
        return (self.kind.mutable or self.kind is kinds.PYTREE) and not self.context & OWNED


@functools.cache
def leaf_entry(context: Context) -> Entry:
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
    places: list[Place] = dataclasses.field(default_factory=list)
    statics: list[Any] = dataclasses.field(default_factory=list)
    leaves: list[int] = dataclasses.field(default_factory=list)
    repeats: list[tuple[int, Place]] = dataclasses.field(default_factory=list)
    """Each later reference to an entry."""

    def derived(self, work_out: Callable[..., T], *args: Hashable) -> T:
        """`work_out(self, *args)`, kept for as long as the layout."""
        known: dict[Hashable, T] = vars(self).setdefault("_derived", {})
        if (key := (work_out, *args)) not in known:
            known[key] = work_out(self, *args)
        return known[key]

    def copy(self) -> "Layout":
        return Layout(*(list(getattr(self, field.name)) for field in dataclasses.fields(self)))

    @functools.cached_property
    def skeleton(self) -> Skeleton:
        """Equal for layouts whose leaves correspond, even if their dicts are ordered otherwise."""
        entries = tuple(entry.skeleton() for entry in self.entries)
        return Skeleton(tuple(self.roots), entries, tuple(statics.fingerprints(self.statics)))

    @functools.cached_property
    def key(self) -> Hashable:
        """What equal layouts share. A frozenset keeps its hash, and gives it with no frame."""
        return frozenset([(self.skeleton, tuple(entry.visible_order() for entry in self.entries))])

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.key == other.key)

    @functools.cached_property
    def leaf_numbers(self) -> dict[int, int]:
        """For a leaf's entry, its position in the flat list of arrays."""
        return {index: number for number, index in enumerate(self.leaves)}

    @functools.cached_property
    def callables(self) -> list[object]:
        """The static values that can be called, and so can reach objects that no walk sees."""
        found = {id(value): value for value in filter(callable, self.statics)}
        return [value for value in found.values() if not isinstance(value, type)]

    @functools.cached_property
    def configs(self) -> list[int]:
        """The static values that can change, so that an equal object is not as good as this one."""
        is_fixed, atoms = by_identity(statics.is_frozen), statics.ATOMS
        return [at for at, x in enumerate(self.statics) if type(x) not in atoms and not is_fixed(x)]

    @functools.cached_property
    def configured_entries(self) -> list[int]:
        """The entries that have such a value in their metadata or auxiliary data."""
        is_fixed = by_identity(lambda value: type(value) is not Recipe and statics.is_frozen(value))
        return [index for index, values in self._aux_objects if not all(map(is_fixed, values))]

    @functools.cached_property
    def _aux_objects(self) -> list[tuple[int, Iterable[object]]]:
        """The entries whose metadata or auxiliary data is more than text and numbers."""
        found = (
            (i, entry.aux_values()) for i, entry in enumerate(self.entries) if entry.aux is not None
        )
        return [pair for pair in found if not statics.BARREN.issuperset(map(type, pair[1]))]

    @functools.cached_property
    def static_objects(self) -> list[tuple[str, object]]:
        """By name, each class and each static value that may hold or read something, once."""
        found: dict[int, tuple[str, object]] = {}

        def add(value: object, place: Place) -> None:
            if type(value) not in statics.BARREN and id(value) not in found:
                found[id(value)] = self.name_at(*place), value

        wanted = {id(x) for x in self.statics if type(x) not in statics.BARREN}
        for index, slots in enumerate([self.roots, *(entry.slots for entry in self.entries)], -1):
            if len(found) == len(wanted):
                break
            for at, slot in enumerate(slots):
                if slot < 0 and id(self.statics[~slot]) in wanted:
                    add(self.statics[~slot], Place(index, at))
        for index, values in self._aux_objects:
            for value in values:
                add(value, self.places[index])
        classes = dict.fromkeys(entry.cls for entry in self.entries)
        return [*found.values(), *((cls.__name__, cls) for cls in classes)]

    @functools.cached_property
    def nodes(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.kind.is_node]

    @functools.cached_property
    def modules(self) -> list[int]:
        return [index for index in self.nodes if self.entries[index].kind is kinds.MODULE]

    @functools.cached_property
    def pytrees(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.kind is kinds.PYTREE]

    @functools.cached_property
    def copies(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.is_copy]

    @functools.cached_property
    def identities(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.has_identity()]

    def children(self, index: int, objects: Sequence[object]) -> list[object]:
        """An entry's children in its own order, taken from a list of objects by entry."""
        values = self.statics
        slots = self.entries[index].ordered_slots
        return [objects[slot] if slot >= 0 else values[~slot] for slot in slots]

    def value(self, slot: Slot, objects: Sequence[object]) -> Any:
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

    def ancestors(self, index: int) -> Iterator[int]:
        while (index := self.places[index].parent) >= 0:
            yield index

    def is_in_state(self, index: int) -> bool:
        """Whether a `State`, and no module, holds the entry."""
        while (index := self.places[index].parent) >= 0 and not self.entries[index].kind.is_node:
            if self.entries[index].cls is flax_adapter.nnx.State:
                return True
        return False

    def is_bridged(self, index: int) -> bool:
        """Whether the Linen bridge holds it, which writes its Variables by replacing them."""
        holders = (self.entries[above].cls for above in self.ancestors(index))
        return any(issubclass(holder, flax_adapter.LinenBridge) for holder in holders)

    def holder(self, index: int) -> int:
        """The Variable whose value includes the entry, or else the entry."""
        while self.entries[index].context & OWNED and not self.entries[index].kind.is_node:
            index = self.places[index].parent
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

    def step(self, index: int, key: object) -> str:
        return self.entries[index].step(key)


def by_identity(test: Callable[[object], bool]) -> Callable[[object], bool]:
    """A large model has the same few static values over and over."""
    known: dict[int, bool] = {}

    def remembering(value: object) -> bool:
        if id(value) not in known:
            known[id(value)] = test(value)
        return known[id(value)]

    return remembering


class Flat(NamedTuple):
    """Some objects, taken apart."""

    layout: Layout
    objects: Sequence[Any]
    """The object of each entry."""
    leaves: Sequence[Any]
    statics: Sequence[Any] = ()
    """Starts with these objects' own static values. The layout may have equal ones of others."""

    def attribute_orders(self) -> tuple[tuple[object, ...], ...]:
        """Those of the modules. Equal layouts may differ in them."""
        modules = (self.objects[index] for index in self.layout.modules)
        return tuple(tuple(flax_adapter.split_module(module)[1]) for module in modules)

    def with_own_configs(self) -> "Flat":
        """With a layout whose configs and order of attributes are those of these very objects."""
        layout = self.layout
        orders = zip(layout.modules, self.attribute_orders(), strict=True)
        reordered = {i: order for i, order in orders if order != layout.entries[i].order}
        if not (layout.configs or layout.configured_entries or reordered):
            return self
        entries = list(layout.entries)
        for index in layout.configured_entries:
            aux = entries[index].kind.split(self.objects[index])[0]
            entries[index] = dataclasses.replace(entries[index], aux=aux)
        for index, order in reordered.items():
            slots = entries[index].slots_for(order)
            entries[index] = dataclasses.replace(entries[index], order=order, ordered_slots=slots)
        values = list(self.statics[: len(layout.statics)])
        return self._replace(layout=dataclasses.replace(layout, entries=entries, statics=values))


def listing(lines: Iterable[str], limit: int = 12) -> str:
    """Lines for a message, indented, and cut short if there are many."""
    found = list(lines)
    rest = [f"... and {len(found) - limit} more"] if len(found) > limit else []
    return "".join(f"\n  {line}" for line in found[:limit] + rest) + "\n"
