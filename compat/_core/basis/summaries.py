"""Snapshots of containers and NumPy arrays. Each equals an object that still holds the same."""

import contextvars
import gc
import types
import weakref
from collections import Counter, OrderedDict, deque
from typing import Any, NamedTuple

import numpy as np

from compat._core.basis.origins import is_users_class
from compat_engine.adapters import flax_adapter, jax_adapter
from compat_engine.objects import statics
from compat_engine.plan.contents import Contents

SEQUENCES = (list, tuple, deque)
CONTAINERS = (*SEQUENCES, OrderedDict, dict, set, frozenset)
NODES = (flax_adapter.Node, flax_adapter.Variable)
_LEADS = (*NODES, types.FunctionType, types.ModuleType, weakref.ref, contextvars.ContextVar)
_ENDS = (type, *jax_adapter.ARRAY_CLASSES)


def plain_base(container: object) -> Any:
    """Its methods see what is stored, whatever a subclass has overridden."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def members(container: object) -> list[object]:
    """A dict's keys, and any other container's items."""
    return list(plain_base(container).__iter__(container))


def items(container: Any) -> list[object]:
    values = dict.values(container) if issubclass(type(container), dict) else ()
    return [*members(container), *values]


class Data(NamedTuple):
    """All that lies within a container which holds no module and no code."""

    classes: set[type]
    mutable: list[object]

    @property
    def is_fixed(self) -> bool:
        return not self.mutable and self.classes - {tuple, frozenset} <= statics.BARREN


def _holds_class(owners: list[object], parts: list[object], classes: set[type]) -> bool:
    """One of the user's, other than as the class of an instance."""
    if not any(issubclass(cls, type) for cls in classes):
        return False
    held = Counter(part for part in parts if issubclass(type(part), type))
    return any(map(is_users_class, held - Counter(map(type, owners))))  # type: ignore[arg-type]


def as_data(container: object) -> Data | None:
    """The collector's view covers objects of every class, a whole level at a time."""
    data, level, seen = Data(set(), []), [container], {id(container)}
    if not issubclass(type(container), CONTAINERS):
        return None
    while level:
        parts = gc.get_referents(*level)
        classes = set(map(type, parts))
        if any(issubclass(cls, _LEADS) for cls in classes) or _holds_class(level, parts, classes):
            return None
        data.classes.update(classes)
        deeper = {cls for cls in classes - statics.BARREN if not issubclass(cls, _ENDS)}
        found = {id(part): part for part in parts if type(part) in deeper} if deeper else {}
        level = [found[key] for key in found.keys() - seen]
        seen.update(found)
        data.mutable.extend(part for part in level if type(part) not in (tuple, frozenset))
    return data


def holds_module(value: object) -> bool:
    return any(map(statics.is_node, statics.nearby(value, any_object=True)))


class NoModule:
    """Equals whatever holds no module. It searches again only if something within has changed."""

    def __init__(self, _: object) -> None:
        self._fixed: object = None
        self._contents = Contents(None)

    def __eq__(self, other: object) -> bool:
        if other is self._fixed or self._contents.are_in(other):
            return True
        if (data := as_data(other)) is None:
            return not holds_module(other)
        self._fixed = other if type(other) in (tuple, frozenset) and not data.mutable else None
        self._contents = Contents(other, *data.mutable)
        return True


class Atoms:
    """A container of numbers, strings and the like."""

    def __init__(self, container: Any) -> None:
        self._cls, self._items = type(container), items(container)
        self._contents = Contents(container)

    def __eq__(self, other: object) -> bool:
        if self._contents.are_in(other):
            return True
        if type(other) is not self._cls or not statics.same(items(other), self._items):
            return False
        self._contents = Contents(other)
        return True


def _is_read_only(array: Any) -> bool:
    """So must all be that it is a view of."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    try:
        return memoryview(array.obj if type(array) is memoryview else array).readonly
    except TypeError:  # it owns its memory
        return True


class Bytes:
    """An array or another buffer. One that cannot be written is known by its identity."""

    def __init__(self, buffer: Any) -> None:
        array = np.asanyarray(buffer)
        self._type = type(buffer), array.dtype, array.shape
        is_fixed = array is buffer and _is_read_only(array)
        self._fixed = weakref.ref(array) if is_fixed else None
        self._bytes = b"" if is_fixed else array.tobytes()

    def __eq__(self, other: Any) -> bool:
        array = np.asanyarray(other)
        if (type(other), array.dtype, array.shape) != self._type:
            return False
        if self._fixed:
            return not array.flags.writeable and self._fixed() is array
        if type(array) is not np.ndarray or not array.flags.c_contiguous or array.dtype.hasobject:
            return bool(array.tobytes() == self._bytes)
        return self._bytes.startswith(array.reshape(-1).view(np.uint8))  # which copies nothing
