"""A plan as tables for the C extension. It accepts what `Shape` and `Settings` accept.

Each entry of the layout has a register, and each static value a place in one tuple. A step checks
the class of one register's object, and hands its children on to their registers and places.
"""

import enum
import functools
import statistics
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds, statics, walk
from compat_engine.objects.layout import Entry, Flat, Layout, Slot, by_identity
from compat_engine.plan import native
from compat_engine.plan.contents import Changeable
from compat_engine.plan.settings import equality_suffices
from compat_engine.plan.shape import leaf_types

_UNSEEN = object()

View = tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]
"""Objects, leaves and static values. A plain tuple, since the extension makes one at each call."""


class _Read(enum.IntEnum):
    """How a step gets an object's children. `_native.c` has the same numbers."""

    LEAF = 0
    VARIABLE = 1
    FIELDS = 2
    VARS = 3
    DICT = 4
    SEQUENCE = 5
    CALL = 6


class _Form(NamedTuple):
    """What the steps for like objects have in common."""

    how: _Read
    cls: type
    argument: Any
    """The keys of the children, the function that gives them, or the classes that a leaf may be."""
    size: int
    fixed: tuple[object, ...] | None = None
    """Children that are part of the shape. For a Variable, the forms of its leaf and metadata."""


@functools.cache
def _peeking(kind: kinds.Kind) -> Callable[[object], list[object]]:
    def peek(obj: object) -> list[object]:
        aux, children = kind.peek(obj)
        return [aux, *children]

    return peek


def _alone(obj: object) -> list[object]:
    return [obj]


def _items(mapping: Mapping[object, object]) -> list[object]:
    return [tuple(mapping.items())]


def _is_plain(items: Any) -> bool:
    """Whether it is a dict that only its own order and plain keys describe."""
    if type(items) not in (dict, defaultdict):
        return False
    return _are_values(items)


def _are_values(values: Collection[object]) -> bool:
    """Whether the extension can compare them by itself."""
    return statics.ATOMS.issuperset(map(type, values)) or all(map(statics.is_value, values))


class _Table:
    def __init__(self, flat: Flat) -> None:
        layout = flat.layout
        self.registers, self.values = len(layout.entries), len(layout.statics)
        self.forms: list[_Form] = []
        self.form_numbers: dict[Hashable, int] = {}
        self.steps: list[int] = []
        """Each is the number of a form, a register, and the targets of the children."""
        self.unvisited: list[object] = []
        """The fingerprints of containers whose static values no step puts in their places."""
        self._statics = layout.statics
        self.allowed = leaf_types(flat)
        self._usual_leaf = statistics.mode(map(type, flat.leaves or [None]))
        self._flat, self._checked_leaves = flat, set[int]()
        for index, (entry, obj) in enumerate(zip(layout.entries, flat.objects, strict=True)):
            if index not in self._checked_leaves:
                self._add_entry(index, entry, obj)

    def _register(self) -> Slot:
        self.registers += 1
        return self.registers - 1

    def _value(self) -> Slot:
        self.values += 1
        return -self.values

    def _number(self, form: _Form, likeness: Hashable = None) -> int:
        number = self.form_numbers.setdefault(likeness or form, len(self.forms))
        if number == len(self.forms):
            self.forms.append(form)
        return number

    def _add(
        self, how: _Read, source: Slot, obj: object, argument: Any, to: Sequence[Slot]
    ) -> None:
        form = _Form(how, type(obj), argument, len(to))
        is_vague = how in (_Read.VARS, _Read.DICT) and not {str}.issuperset(map(type, argument))
        likeness = form._replace(argument=statics.fingerprint(argument)) if is_vague else form
        self.steps += self._number(form, likeness), source, *to

    def _add_items(self, how: _Read, source: Slot, obj: Any, known: dict[Any, Slot]) -> None:
        """A dict or an object's attributes. What is not `known` is static."""
        keys = tuple(obj if how is _Read.DICT else vars(obj))
        self._add(how, source, obj, keys, [known[k] if k in known else self._value() for k in keys])

    def _notes_form(self, notes: dict[Any, object]) -> int | None:
        """Metadata is mostly the same for many Variables, and seldom changes."""
        keys, values = tuple(notes), tuple(notes.values())
        if not _are_values(keys + values):
            return None
        form = _Form(_Read.DICT, type(notes), keys, len(keys), values)
        return self._number(form, (type(notes), *statics.fingerprints(keys + values)))

    def _leaf_form(self, index: int) -> int:
        context = self._flat.layout.entries[index].context & walk.LEAF_FLAGS
        allowed = self.allowed[context]
        cls = self._usual_leaf if self._usual_leaf in allowed else type(self._flat.objects[index])
        return self._number(_Form(_Read.LEAF, cls, allowed, 0), (_Read.LEAF, context))

    def _add_entry(self, index: int, entry: Entry, obj: Any) -> None:
        kind, cls = entry.kind, entry.cls
        if kind is kinds.LEAF:
            self.steps += self._leaf_form(index), index
        elif kind is kinds.VARIABLE:
            self._add_variable(index, obj, entry.slots[0])
        elif kind is kinds.MODULE:
            self._add_module(index, obj, _by_key(entry))
        elif cls in (list, tuple) or _is_named_tuple(entry, obj):
            self._add(_Read.SEQUENCE, index, obj, None, entry.ordered_slots)
        elif _is_plain(obj):
            self._add(_Read.DICT, index, obj, tuple(obj), entry.slots_in(obj))
            if cls is defaultdict:
                self._add(_Read.FIELDS, index, obj, ("default_factory",), [self._value()])
        elif kind is kinds.SET:  # compared as a whole, with no copy
            self._add(_Read.CALL, index, obj, _alone, [self._value()])
        elif kind in (kinds.DICT, kinds.LIST) and self._is_large_table(entry):
            self._add(_Read.CALL, index, obj, _alone, [self._value()])
            self.unvisited.append(statics.fingerprint(obj))
        elif kind is kinds.RECORD and _has_only_dict(cls):
            self._add_items(_Read.VARS, index, obj, _by_key(entry))
        elif (field := flax_adapter.FIELD_WITH_CHILDREN.get(cls)) and _is_plain(
            getattr(obj, field)
        ):
            self._add(_Read.FIELDS, index, obj, (field,), [items := self._register()])
            self._add_items(_Read.DICT, items, getattr(obj, field), _by_key(entry))
        else:
            self._add(_Read.CALL, index, obj, _peeking(kind), [self._value(), *entry.slots_in(obj)])

    def _is_large_table(self, entry: Entry) -> bool:
        """Going through an `OrderedDict` is slow."""
        if len(entry.slots) < 1000 or max(entry.slots) >= 0:
            return False
        return all(statics.is_value(self._statics[~slot]) for slot in entry.slots)

    def _add_variable(self, index: int, variable: object, value: Slot) -> None:
        if not flax_adapter.METADATA_FIELD:
            known = {flax_adapter.VALUE_FIELD: value, flax_adapter.TRACE_FIELD: self._register()}
            return self._add_items(_Read.VARS, index, variable, known)
        fields = flax_adapter.VALUE_FIELD, flax_adapter.METADATA_FIELD
        metadata = flax_adapter.metadata(variable)
        has_leaf = value >= 0 and self._flat.layout.entries[value].kind is kinds.LEAF
        if has_leaf and (notes := self._notes_form(metadata)) is not None:
            form = _Form(_Read.VARIABLE, type(variable), fields, 2, (self._leaf_form(value), notes))
            self.steps += self._number(form), index, value
            return self._checked_leaves.add(value)
        self._add(_Read.FIELDS, index, variable, fields, [value, items := self._register()])
        return self._add_items(_Read.DICT, items, metadata, {})

    def _add_module(self, index: int, module: object, known: dict[object, Slot]) -> None:
        state, record = map(vars(module).get, (flax_adapter.STATE_KEY, flax_adapter.DATA_KEY))
        if state is not None:
            known[flax_adapter.STATE_KEY] = self._register()
        if type(record) in (dict, flax_adapter.EDITED_RECORD):
            known[flax_adapter.DATA_KEY] = self._register()
        self._add_items(_Read.VARS, index, module, known)
        if state is not None:
            flags = tuple(flax_adapter.module_flags([state]))
            form = _Form(_Read.FIELDS, type(state), flax_adapter.FLAGS, len(flags), flags)
            self.steps += self._number(form), known[flax_adapter.STATE_KEY]
        if type(record) is dict:
            self._add_items(_Read.DICT, known[flax_adapter.DATA_KEY], record, {})
        elif type(record) is flax_adapter.EDITED_RECORD:
            self._add(_Read.CALL, known[flax_adapter.DATA_KEY], record, _items, [self._value()])


def _by_key(entry: Entry) -> dict[object, Slot]:
    return dict(zip(entry.keys, entry.slots, strict=True))


def _has_only_dict(cls: type) -> bool:
    return cls is types.SimpleNamespace or bool(
        cls.__dictoffset__ and not flax_adapter.slot_names(cls)
    )


def _is_named_tuple(entry: Entry, obj: object) -> bool:
    """One that JAX takes apart as it does any other, and not by a rule that was registered."""
    if entry.kind is not kinds.PYTREE or not isinstance(obj, tuple):
        return False
    aux, children = entry.kind.peek(obj)
    return aux is entry.cls and kinds.identical(children, obj)


class NativeShape:
    def __init__(self, flat: Flat) -> None:
        table, layout = _Table(flat), flat.layout
        roots, leaves, unique = tuple(layout.roots), tuple(layout.leaves), tuple(layout.identities)
        counts = len(layout.entries), table.registers, table.values
        self._gatherer = native.extension.Gatherer(
            roots, tuple(table.forms), tuple(table.steps), leaves, unique, *counts
        )
        self._gatherer.last = *layout.statics, *[_UNSEEN] * (table.values - len(layout.statics))
        self.gather = self._gatherer.gather
        self.leaf_types = table.allowed
        contexts = [layout.entries[index].context for index in layout.leaves]
        steps = table.form_numbers, table.steps
        self.signature = roots, leaves, unique, contexts, steps, table.unvisited

    def parts(self, view: View) -> View:
        """For a view that some settings have accepted."""
        _, _, self._gatherer.last = view
        return view


class NativeSettings:
    def __init__(self, view: View, layout: Layout) -> None:
        self.layout, (_, _, self._values) = layout, view
        is_fixed, is_easy = by_identity(statics.is_frozen), by_identity(equality_suffices)
        self._changeable = {
            at: Changeable(value) for at, value in enumerate(self._values) if not is_fixed(value)
        }
        self._easy = bytes(map(is_easy, self._values))

    def matches(self, view: View) -> bool:
        _, _, values = view
        known = self._values
        if values is known and not self._changeable:
            return True
        try:
            if values is not known:
                for at in native.extension.differences(values, known):
                    if at not in self._changeable and not self._same(at, values[at], known[at]):
                        return False
            for at, expected in self._changeable.items():
                if not expected.matches(values[at]):
                    return False
        except (TypeError, ValueError):  # an `==` that gives no bool
            return False
        self._values = values  # these are likely to come again, and `is` is cheaper than `==`
        return True

    def _same(self, at: int, value: object, known: object) -> bool:
        if type(value) is not type(known):
            return False
        return bool(value == known) if self._easy[at] else statics.same(value, known)
