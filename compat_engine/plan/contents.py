"""Seeing that a large value has not changed, without taking its fingerprint again."""

import gc
import itertools
import struct
from collections import OrderedDict, deque
from typing import Any

from compat_engine.objects import statics
from compat_engine.plan import native

CONTAINERS = (OrderedDict, dict, list, tuple, deque, set, frozenset)
_joined = itertools.chain.from_iterable


def referents(objects: list[object]) -> list[Any]:
    """The collector's view, which on Python 3.13 lacks the values of a dict from `vars`."""
    blank = itertools.filterfalse(gc.get_referents, [obj for obj in objects if type(obj) is dict])
    return [*gc.get_referents(*objects), *_joined(map(dict.values, blank))]


def _parts(obj: object) -> tuple[object, ...]:
    """All that it refers to. The collector does not show all of a dict."""
    items = dict.items(obj) if isinstance(obj, dict) else ()
    return *(() if type(obj) is dict else gc.get_referents(obj)), *_joined(items)


def _addresses(parts: tuple[object, ...]) -> bytes:
    return struct.pack(f"{len(parts)}P", *map(id, parts))


def _has_parts(obj: object, addresses: bytes, /) -> bool:
    return _addresses(_parts(obj)) == addresses


has_parts = native.extension.has_parts if native.IS_IN_USE else _has_parts


class Contents:
    """What some containers hold right now. It keeps that alive, but not the first container."""

    def __init__(self, value: object, *inner: object) -> None:
        self._parts = list(map(_parts, (value, *inner)))  # so that no address is used again
        self._addresses, *others = map(_addresses, self._parts)
        self._cls, self._inner = (
            type(value),
            list(zip(inner, map(type, inner), others, strict=True)),
        )

    def are_in(self, value: object) -> bool:
        if type(value) is not self._cls or not has_parts(value, self._addresses):
            return False
        return all(type(obj) is cls and has_parts(obj, known) for obj, cls, known in self._inner)


def _children(obj: Any) -> list[object] | None:
    """What its fingerprint is made of. None if that can change while these stay."""
    cls: type = type(obj)
    base: Any = next((base for base in CONTAINERS if issubclass(cls, base)), None)
    if base is None and not statics.is_record(cls):
        return None
    reader = "items" if issubclass(cls, dict) else "__iter__"
    if base and getattr(cls, reader) is not getattr(base, reader):
        return None
    items = [*obj, *dict.values(obj)] if issubclass(cls, dict) else list(obj) if base else []
    own = statics.attributes(obj).values() if statics.has_attributes(cls) else ()
    return [*items, *own, *([vars(obj)] if cls.__dictoffset__ and base is not cls else ())]


def _deep_contents(value: object) -> Contents | None:
    found, pending = {id(value): value}, [value]
    while pending:
        if (children := _children(pending.pop())) is None:
            return None
        for child in children:
            if type(child) not in statics.ATOMS and id(child) not in found:  # noqa: SIM102
                if not statics.is_frozen(child):
                    found[id(child)] = child
                    pending.append(child)
    return Contents(*found.values())


class Changeable:
    """A static value that may be changed in place, as it is now."""

    def __init__(self, value: object) -> None:
        self._fingerprint = statics.fingerprint(value)
        self._contents: Contents | None = None
        self._last = id(value)

    def matches(self, value: object) -> bool:
        if self._contents and self._contents.are_in(value):
            return True
        # Only what comes again is worth it. Taken first, in case another thread changes the value.
        contents = _deep_contents(value) if id(value) == self._last else self._contents
        if statics.fingerprint(value) != self._fingerprint:
            return False
        self._contents, self._last = contents, id(value)
        return True
