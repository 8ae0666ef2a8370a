"""How static values are compared: by type, and by content where Python has a notion of it."""

import dataclasses
import enum
import functools
import types
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from tree_mode import flax_adapter, jax_adapter

TEXT_LIKE = frozenset({type(None), str, bytes, type, types.FunctionType, type(Ellipsis)})
"""Types whose values equal no value of another common type."""
ATOMS = TEXT_LIKE | {bool, int}
"""Immutable types for which `==` and the type say everything."""
_SEQUENCES = (tuple, list, deque)
_NUMBERS = (float, complex, np.generic)


class _ByIdentity:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value


class _ByEquality(_ByIdentity):
    """For objects that may be unhashable, or whose `==` may not give a bool."""

    __slots__ = ()
    __hash__ = _ByIdentity.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ByEquality) or type(self.value) is not type(other.value):
            return False
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (TypeError, ValueError):
            return False


def is_node(value: Any) -> bool:
    return issubclass(type(value), (flax_adapter.Node, flax_adapter.Variable))


def is_record(cls: type) -> bool:
    """Whether instances are plain bags of attributes, which can be compared and copied."""
    if cls is types.SimpleNamespace:
        return True
    return (
        dataclasses.is_dataclass(cls)
        and cls.__new__ is object.__new__
        # A GraphDef is as large as its model, and has its own `==`.
        and not issubclass(cls, (flax_adapter.Node, *flax_adapter.GRAPH_DEFS))
    )


def is_unique(cls: Any) -> bool:
    """Whether a copy of an instance would not equal it."""
    return cls.__eq__ is object.__eq__


def has_attributes(cls: type) -> bool:
    return bool(cls.__dictoffset__ or flax_adapter.slot_names(cls))


def attributes(value: Any) -> dict[str, Any]:
    """What an object keeps in its `__dict__` and its slots."""
    cls: Any = type(value)
    found = dict(vars(value)) if cls.__dictoffset__ else {}
    for name in flax_adapter.slot_names(cls):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def fingerprint(value: Any, _open: tuple[int, ...] = ()) -> Hashable:
    """A hashable snapshot. Two are equal if a trace cannot tell the values apart."""
    cls: Any = type(value)
    if cls in ATOMS or isinstance(value, (type, enum.Enum)):
        return cls, value
    if isinstance(value, _NUMBERS):
        return cls, repr(value)  # tells -0.0 from 0.0, and lets nan equal nan
    if id(value) in _open:
        return _open.index(id(value))
    inner = functools.partial(fingerprint, _open=(*_open, id(value)))
    if isinstance(value, _SEQUENCES):
        return cls, tuple(map(inner, value))
    if isinstance(value, dict):
        return cls, tuple(map(inner, value.items()))
    if isinstance(value, (set, frozenset)):
        return cls, frozenset(map(inner, value))
    if isinstance(value, bytearray):
        return cls, bytes(value)
    if isinstance(value, np.ndarray):
        return cls, value.dtype, value.shape, value.tobytes()
    if isinstance(value, (*jax_adapter.ARRAY_CLASSES, flax_adapter.Variable)):
        return _ByIdentity(value)
    if is_record(cls):
        return _ByIdentity(value) if is_unique(cls) else cls, inner(attributes(value))
    return _ByEquality(value)


def is_opaque(value: Any) -> bool:
    """Whether the value is compared by its type and `==` alone."""
    if isinstance(value, (*_SEQUENCES, dict, set, frozenset)):
        return False
    return isinstance(value, (type, enum.Enum)) or isinstance(fingerprint(value), _ByEquality)


def same(first: Any, second: Any) -> bool:
    return first is second or fingerprint(first) == fingerprint(second)


def _is_frozen_record(cls: Any) -> bool:
    return is_record(cls) and cls is not types.SimpleNamespace and cls.__dataclass_params__.frozen


def is_frozen(value: Any) -> bool:
    """Whether the value holds no state, and its fingerprint can never change."""
    cls: Any = type(value)
    if cls in ATOMS or cls is float:
        return True
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_frozen, value))
    if isinstance(value, (list, dict, set, deque, bytearray, *jax_adapter.ARRAY_CLASSES)):
        return False
    if is_node(value):
        return False
    if is_record(cls):
        return _is_frozen_record(cls) and all(map(is_frozen, attributes(value).values()))
    if jax_adapter.flatten_one_level(value) is not None:
        return isinstance(value, flax_adapter.GRAPH_DEFS)
    return not (callable(value) and holds_nodes(value))


def copy_containers(value: Any) -> Any:
    """A copy that shares everything except plain lists, dicts and sets."""
    cls: Any = type(value)
    if cls is dict:
        if ATOMS.issuperset(map(type, value.values())):
            return value.copy()
        return {key: copy_containers(item) for key, item in value.items()}
    if cls is list or cls is set or (cls is tuple and not is_frozen(value)):
        return cls(map(copy_containers, value))
    return value


def _contents(value: Any, any_object: bool) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, (*_SEQUENCES, set, frozenset)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, (type, types.ModuleType, *jax_adapter.ARRAY_CLASSES)):
        return []
    if isinstance(value, types.FunctionType):
        return list(cell_contents(value).values()) if any_object else []
    if (flat := jax_adapter.flatten_one_level(value)) is not None:
        return list(flat[0])
    return list(attributes(value).values()) if any_object or is_record(type(value)) else []


def cell_contents(function: types.FunctionType) -> dict[str, Any]:
    """The closure's variables that are bound."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


_SEARCH_LIMIT = 2_000
"""Searches stop here, since a closure may name a whole data set."""
_BARREN = (ATOMS - {types.FunctionType}) | {float}


def nearby(value: Any, any_object: bool = False) -> Iterator[Any]:
    """The value and what it holds, breadth first, without entering modules or Variables."""
    queue, seen = deque([value]), {id(value): value}
    while queue:
        yield (item := queue.popleft())
        if not is_node(item):
            for child in _contents(item, any_object)[: _SEARCH_LIMIT - len(seen)]:
                if type(child) not in _BARREN and id(child) not in seen:
                    seen[id(child)] = child
                    queue.append(child)


def holds_nodes(value: Any) -> bool:
    """Whether the value is or contains a module or a Variable."""
    return any(map(is_node, nearby(value)))
