"""Taking objects apart into a layout and leaves. It uses no recursion, so depth has no limit."""

import contextlib
import functools
import numbers
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.errors import AliasError, UnsupportedError
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import (
    ARRAYS,
    COPIED,
    NUMBERS,
    PLAIN,
    ROOT,
    VALUE,
    Context,
    Entry,
    Flat,
    Layout,
    Place,
    Slot,
    has_identity,
    leaf_entry,
)

NUMBER_TYPES = frozenset({bool, int, float, complex})
SCALAR_TYPES = statics.TEXT_LIKE | NUMBER_TYPES
"""They have no children, and are static unless the context makes them leaves."""
LEAF_FLAGS = ARRAYS | NUMBERS | PLAIN
"""The part of a context that decides what is a leaf."""
_STATIC_TYPES = {
    0: SCALAR_TYPES,
    NUMBERS: statics.TEXT_LIKE,
    NUMBERS | PLAIN: frozenset({type(None)}),
}
array_types: set[type] = set()
"""The array classes met so far, since a set is faster to ask than `isinstance`."""
_VALUE_ENTRY = leaf_entry(VALUE)
_new = tuple.__new__
"""The constructor of a named tuple runs Python code."""


def classify(value: Any, context: Context) -> kinds.Kind | None:
    """The value's kind in this context, or None if it is static."""
    cls = type(value)
    if cls in _STATIC_TYPES[context & (NUMBERS | PLAIN)]:
        return None
    if kind := kinds.OF_NODE_CLASS.get(cls):
        return kind
    if cls in array_types or issubclass(cls, jax_adapter.ARRAY_CLASSES):
        array_types.add(cls)
        if cls is np.ndarray and value.dtype.kind in "OSUMm":
            return kinds.LEAF if context & PLAIN else None
        return kinds.LEAF if context & ARRAYS or isinstance(value, jax_adapter.Tracer) else None
    if cls in NUMBER_TYPES:
        return kinds.LEAF
    kind = kinds.kind_of(value)
    if kind is None:
        if reason := flax_adapter.unsupported_reason(cls):
            raise UnsupportedError(reason)
        if isinstance(value, jax_adapter.ARRAY_CLASSES):  # registered with `jax.Array` virtually
            return kinds.LEAF if context & ARRAYS else None
        is_number = isinstance(value, (numbers.Number, np.bool_))
        return kinds.LEAF if context & (NUMBERS if is_number else PLAIN) else None
    if kind.is_node:
        return kind
    if context & PLAIN:
        is_opaque = kind in (kinds.SET, kinds.RECORD) and not statics.holds_nodes(value)
        return kinds.LEAF if is_opaque else kind
    if kind is kinds.RECORD and statics.is_unique(cls) and not statics.holds_nodes(value):
        return None
    if kind is kinds.RECORD or not (kind.mutable or context & NUMBERS):
        return None if statics.is_frozen(value) else kind
    return kind


def leaves_by_class() -> set[type]:
    """The classes of which `classify` takes every instance alike."""
    return (array_types | NUMBER_TYPES) - {np.ndarray}


def _sort_key(key: object) -> tuple[int, int | str]:
    if isinstance(key, int):
        return 0, key
    return (1, key) if isinstance(key, str) else (2, repr(key))


class _Permutation(NamedTuple):
    forward: list[int]
    inverse: list[int]


@functools.lru_cache(maxsize=4096)
def _sorting(cls: type, keys: tuple[object, ...]) -> _Permutation | None:
    """What sorts the keys as Flax's paths are. None if they are sorted."""
    positions = range(len(keys))
    ranked = sorted(positions, key=lambda at: _sort_key(flax_adapter.path_key(cls, keys[at])))
    if ranked == list(positions):
        return None
    return _Permutation(ranked, sorted(positions, key=ranked.__getitem__))


def describe(obj: object, kind: kinds.Kind, context: Context) -> tuple[Entry, Sequence[object]]:
    """An entry for the object, still without slots, and the children in the order of its keys."""
    aux, order, values = kind.split(obj)
    entry = Entry(kind, type(obj), aux, context, order, (), order)
    if kind in (kinds.MODULE, kinds.DICT, kinds.RECORD) and (sort := _sorting(entry.cls, order)):
        entry.keys = tuple(map(order.__getitem__, sort.forward))
        values = list(map(values.__getitem__, sort.forward))
    return entry, values


def set_slots(entry: Entry, slots: Sequence[Slot]) -> None:
    entry.slots = entry.ordered_slots = slots
    if entry.keys is not entry.order and (sort := _sorting(entry.cls, entry.order)):
        entry.ordered_slots = list(map(slots.__getitem__, sort.inverse))


def _as_copy(entry: Entry) -> None:
    entry.is_copy = True
    if entry.kind is kinds.DICT and entry.cls is not OrderedDict:
        with contextlib.suppress(TypeError):  # JAX refuses keys that cannot be sorted
            entry.order = tuple(sorted(entry.keys))
            entry.ordered_slots = entry.slots_for(entry.order)


_Frame = tuple[int, list[Slot], Iterator[tuple[object, Context]]]
"""An entry, the slots that it has so far, and the children that are left."""


class Walker:
    """Adds objects to a layout. An object in `known` becomes a reference to its entry."""

    def __init__(self, layout: Layout, objects: list[object], unwrap_refs: bool = False) -> None:
        self.layout, self.objects, self.unwrap_refs = layout, objects, unwrap_refs
        self.known: dict[int, int] = {}
        self._open: set[int] = set()

    def add_root(self, value: object, context: Context, name: str) -> Slot:
        self.layout.names.append(name)
        slot = self.add(value, context, -1, len(self.layout.roots))
        self.layout.roots.append(slot)
        return slot

    def add(self, value: object, context: Context, parent: int, position: int) -> Slot:
        stack: list[_Frame] = []
        visit, values = self._visit, self.layout.statics
        slot = visit(value, context, parent, position, stack)
        while stack:
            depth = len(stack)
            parent, slots, children = stack[-1]
            for child, context in children:
                if type(child) in _STATIC_TYPES[context & (NUMBERS | PLAIN)]:
                    slots.append(~len(values))
                    values.append(child)
                    continue
                slots.append(visit(child, context, parent, len(slots), stack))
                if len(stack) > depth:
                    break
            else:
                stack.pop()
                self._open.discard(id(self.objects[parent]))
                set_slots(entry := self.layout.entries[parent], slots)
                if entry.context & COPIED and self._is_plain_data(entry):
                    _as_copy(entry)
        return slot

    def _is_plain_data(self, entry: Entry) -> bool:
        if entry.kind.is_node or entry.kind.indirect or flax_adapter.is_state_leaf_class(entry.cls):
            return False
        children = (self.layout.entries[slot] for slot in entry.slots if slot >= 0)
        return all(child.is_copy or child.kind is kinds.LEAF for child in children)

    def _visit(
        self, value: object, context: Context, parent: int, position: int, stack: list[_Frame]
    ) -> Slot:
        layout = self.layout
        try:
            kind = classify(value, context)
        except UnsupportedError as error:
            raise UnsupportedError(f"`{layout.name_at(parent, position)}`: {error}.") from None
        if kind is None:
            layout.statics.append(value)
            return -len(layout.statics)
        index, place = len(layout.entries), _new(Place, (parent, position))
        if kind is kinds.LEAF and not (self.unwrap_refs and jax_adapter.is_ref(value)):
            entry = leaf_entry(context)
            layout.leaves.append(index)
        else:
            kind = kinds.NEW_REF if kind is kinds.LEAF else kind
            is_unique = kind.is_node or kind is kinds.NEW_REF or has_identity(kind, context)
            if is_unique and (first := self.known.setdefault(id(value), index)) != index:
                layout.repeats.append((first, place))
                return first
            if kind is kinds.VARIABLE and self._add_usual_variable(value, context, place):
                return index
            if not is_unique:
                self._enter(value, parent, position)
            entry, children = describe(value, kind, context)
            stack.append((index, [], zip(children, entry.child_contexts(), strict=True)))
        layout.entries.append(entry)
        layout.places.append(place)
        self.objects.append(value)
        return index

    def _add_usual_variable(self, variable: object, context: Context, place: Place) -> bool:
        """One that holds a JAX array is most of a model, and needs no turn on the stack."""
        aux, keys, (array,) = kinds.VARIABLE.split(variable)
        if type(array) not in array_types or type(array) is np.ndarray or self.unwrap_refs:
            return False
        layout = self.layout
        slots = [(index := len(layout.entries)) + 1]
        entry = Entry(kinds.VARIABLE, type(variable), aux, context, keys, slots, keys, slots)
        layout.entries += entry, _VALUE_ENTRY
        layout.places += place, _new(Place, (index, 0))
        layout.leaves += slots
        self.objects += variable, array
        return True

    def _enter(self, container: object, parent: int, position: int) -> None:
        """Refuse a cycle that no object with an identity interrupts: it would never end."""
        if id(container) in self._open:
            above = parent
            while above >= 0 and not self.layout.entries[above].has_identity():
                if self.objects[above] is container:
                    raise AliasError(
                        f"`{self.layout.name_at(parent, position)}` contains itself. "
                        "Only modules can form a cycle: keep the container in one, or break it."
                    )
                above = self.layout.places[above].parent
        self._open.add(id(container))


def walk(
    roots: Sequence[object], names: Sequence[str], contexts: Sequence[Context] | None = None
) -> Flat:
    walker = Walker(Layout(), [])
    for root, name, context in zip(roots, names, contexts or [ROOT] * len(roots), strict=True):
        walker.add_root(root, context, name)
    layout, objects = walker.layout, walker.objects
    access.note_read(objects)
    return Flat(layout, objects, [objects[index] for index in layout.leaves], layout.statics)
