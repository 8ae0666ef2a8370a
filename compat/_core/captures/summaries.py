"""Snapshots of containers and NumPy arrays. Each equals an object that still holds the same."""

import contextvars
import enum
import functools
import pathlib
import types
import weakref
from collections import Counter, deque
from itertools import chain
from typing import Any

import numpy as np

from compat._core.captures.origins import is_users_class
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import statics
from compat_engine.plan.contents import CONTAINERS, Contents, referents

SEQUENCES = (list, tuple, deque)
INERT = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum, pathlib.PurePath),
    *(np.generic, np.dtype, np.ufunc, types.CodeType, types.EllipsisType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.WrapperDescriptorType),
    *(cls for cls in jax_adapter.ARRAY_CLASSES if cls is not np.ndarray),
)
"""Nothing that a trace can see of these ever changes."""
_NODES = (flax_adapter.Node, flax_adapter.Variable)
_LEADS = (*_NODES, types.FunctionType, types.ModuleType, weakref.ref, contextvars.ContextVar)
_ENDS = (type, np.ndarray, *INERT)


def is_inert(value: object) -> bool:
    try:
        return type(value) is object or issubclass(type(value), INERT)
    except TypeError:  # its metaclass has no hash
        return False


def plain_base(container: object) -> Any:
    """Its methods see what is stored, whatever a subclass has overridden."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def members(container: object) -> list[object]:
    """A dict's keys, and any other container's items."""
    return list(plain_base(container).__iter__(container))


def items(container: Any) -> list[object]:
    values = dict.values(container) if issubclass(type(container), dict) else ()
    return [*members(container), *values]


@functools.lru_cache(maxsize=1024)
def _leads_on(cls: type) -> bool | None:
    """Whether an instance may lead to a module. None if that depends on what it holds."""
    return True if issubclass(cls, _LEADS) else False if issubclass(cls, _ENDS) else None


def may_hold_module(container: object, deeply: bool = True) -> bool:
    """The collector's view covers objects of every class, a whole level at a time."""
    level, seen = [container], {id(container)}
    while level:
        parts = referents(level)
        classes = set(map(type, parts))
        if any(map(_leads_on, classes)):
            return True
        if any(issubclass(cls, type) for cls in classes):  # an instance refers to its class
            held = Counter(part for part in parts if issubclass(type(part), type))
            if any(map(is_users_class, held - Counter(map(type, level)))):
                return True
        deeper = {cls for cls in classes if deeply and _leads_on(cls) is None}
        found = {id(part): part for part in parts if type(part) in deeper} if deeper else {}
        level = [found[key] for key in found.keys() - seen]
        seen.update(found)
    return False


def holds_module(value: object) -> bool:
    return any(map(statics.is_node, statics.nearby(value, any_object=True)))


def _is_sealed(cls: type) -> bool:
    return cls is frozenset or (issubclass(cls, tuple) and not cls.__dictoffset__)


def holds_only_fixed(container: object) -> bool:
    """Whether its items are made of tuples, numbers and strings."""
    level: list[Any] = items(container)
    while deeper := set(map(type, level)) - (statics.BARREN - {type}):
        if not all(map(_is_sealed, deeper)):
            return False
        level = list(chain.from_iterable(part for part in level if type(part) in deeper))
    return True


def is_fixed(value: object) -> bool:
    return holds_only_fixed([value])


class Atoms:
    """A container of fixed values."""

    def __init__(self, container: object) -> None:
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

    def __init__(self, buffer: object) -> None:
        array = np.asanyarray(buffer)
        self._type = type(buffer), array.dtype, array.shape
        is_fixed = array is buffer and _is_read_only(array)
        self._fixed = weakref.ref(array) if is_fixed else None
        self._bytes = b"" if is_fixed else array.tobytes()

    def __eq__(self, other: object) -> bool:
        array = np.asanyarray(other)
        if (type(other), array.dtype, array.shape) != self._type:
            return False
        if self._fixed:
            return not array.flags.writeable and self._fixed() is array
        if type(array) is not np.ndarray or not array.flags.c_contiguous or array.dtype.hasobject:
            return bool(array.tobytes() == self._bytes)
        return self._bytes.startswith(array.reshape(-1).view(np.uint8))  # which copies nothing
