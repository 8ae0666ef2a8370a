"""Noticing which objects a function touched."""

import functools
import operator
from collections.abc import Iterable, Sequence
from itertools import compress, count
from typing import Any

from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Entry, Flat, Layout
from compat_engine.objects.rebuild import roots_of
from compat_engine.plan import shared


class Snapshot:
    """Taken before the function runs. The layout is most of it."""

    def __init__(self, flat: Flat) -> None:
        self.flat = flat
        self._pytrees = {
            index: (*kinds.PYTREE.peek(flat.objects[index]), _attribute_values(flat.objects[index]))
            for index in flat.layout.pytrees
        }
        self._planner = shared.planner_for_copies(flat.layout)
        if self._planner and not self._replanned():
            self._planner.try_to_learn(roots_of(flat), flat)

    def _replanned(self) -> Flat | None:
        planner = self._planner
        return planner.recognise(roots_of(self.flat), is_read=False) if planner else None

    def _suspects(self) -> Iterable[int]:
        """Where the plan still holds, only what has given way to another, and its holders."""
        layout, objects, *_ = self.flat
        if (now := self._replanned()) is None:
            return range(len(objects))
        moved = set(compress(count(), map(operator.is_not, objects, now.objects)))
        places = [layout.places[index] for index in moved]
        places += [place for index, place in layout.repeats if index in moved]
        return sorted(moved.union(place.parent for place in places) - {-1})

    def touched(self) -> list[int]:
        """The entries whose own contents are no longer the same objects."""
        layout, objects, *_ = self.flat
        found = []
        for index in self._suspects():
            entry, obj = layout.entries[index], objects[index]
            kind = entry.kind
            if kind is kinds.VARIABLE:
                same = flax_adapter.raw_value(obj) is layout.value(entry.slots[0], objects)
                same = same and same_metadata(entry, flax_adapter.metadata(obj))
            elif kind.mutable:
                aux, order, values = kind.split(obj)
                if kind.dotted and len(order) > len(entry.order) and forget_cached(obj, entry.keys):
                    aux, order, values = kind.split(obj)
                same = (
                    type(obj) is entry.cls
                    and order == entry.order
                    and kinds.identical(values, layout.children(index, objects))
                    and _same_aux(entry, aux)
                )
            else:
                same = kind is not kinds.PYTREE or _same_pytree(obj, *self._pytrees[index])
            if not same:
                found.append(index)
        return found


def forget_cached(obj: object, known: Iterable[object]) -> bool:
    """Reading a `cached_property` is no write. Its value may be a tracer, so it is dropped."""
    cached = [
        name
        for name in getattr(obj, "__dict__", {}).keys() - set(known)
        if isinstance(getattr(type(obj), str(name), None), functools.cached_property)
    ]
    for name in cached:
        del vars(obj)[name]
    return bool(cached)


def same_metadata(entry: Entry, items: dict[str, object]) -> bool:
    if kinds.identical(list(items.values()), list(entry.aux.values())):
        return items.keys() == entry.aux.keys()  # type: ignore[no-any-return]
    return _same_aux(entry, items)


def _same_aux(entry: Entry, aux: Any) -> bool:
    if entry.kind is kinds.MODULE and aux.record is entry.aux.record:
        return bool(aux.flags == entry.aux.flags)
    return entry.kind.tag(aux, entry.keys) == entry.kind.tag(entry.aux, entry.keys)


def _attribute_values(obj: object) -> list[object]:
    return list(statics.attributes(obj).values())


def _same_pytree(
    obj: object, aux: object, children: Sequence[object], attributes: list[object]
) -> bool:
    aux_now, now = kinds.PYTREE.peek(obj)
    if len(now) != len(children) or not statics.same(aux, aux_now):
        return False
    moved = [at for at, child in enumerate(now) if child is not children[at]]
    if not moved:
        return True
    # Some nodes make new children each time that they are flattened.
    _, again = kinds.PYTREE.peek(obj)
    if any(again[at] is now[at] for at in moved):
        return False
    return kinds.identical(attributes, _attribute_values(obj))


class OpaqueGuard:
    """Static objects are the caller's own inside a trace, so a tracer can be stored in them."""

    def __init__(self, layout: Layout) -> None:
        self._saved = [
            (obj, kind, kind.split(obj))
            for value in layout.derived(_users_instances)
            for obj in (value, *statics.attributes(value).values())
            if (kind := _editable_kind(obj))
        ]

    def undo_leaks(self) -> object:
        """Restore each object that was given a tracer, and return one of them, or None."""
        leaked = None
        for obj, kind, (aux, keys, values) in self._saved:
            _, _, now = kind.split(obj)
            if not kinds.identical(now, values):
                old = set(map(id, values))
                if holds_tracer([value for value in now if id(value) not in old]):
                    kind.fill(obj, aux, keys, values)
                    leaked = obj
        return leaked


def _users_instances(layout: Layout) -> list[object]:
    distinct = dict(zip(map(id, layout.statics), layout.statics, strict=True))
    return list(filter(statics.is_users_instance, distinct.values()))


def _editable_kind(obj: object) -> kinds.Kind | None:
    if type(obj) in (list, dict):
        return kinds.kind_of(obj)
    return kinds.RECORD if statics.is_users_instance(obj) and not statics.is_node(obj) else None


def holds_tracer(value: object) -> bool:
    return any(isinstance(item, jax_adapter.Tracer) for item in statics.nearby(value, True))
