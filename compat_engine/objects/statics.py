"""How static values are compared: by type, and by content where Python has a notion of it."""

import contextlib
import dataclasses
import enum
import functools
import reprlib
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from compat_engine.adapters import flax as flax_adapter, jax_adapter

TEXT_LIKE = frozenset({type(None), str, bytes, type, types.FunctionType, type(Ellipsis)})
"""Types whose values equal no value of another common type."""
ATOMS = TEXT_LIKE | {bool, int}
"""Immutable types for which `==` and the type say everything."""
_SEQUENCES = (tuple, list, deque)
_NUMBERS = (float, complex, np.generic)


class _ByIdentity:
    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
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


class _ByHash(_ByEquality):
    """For objects with a hash of their own. It is taken now, since they may be changed later."""

    __slots__ = ("hash",)

    def __init__(self, value: object) -> None:
        self.value, self.hash = value, hash(value)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByHash) and self.hash == other.hash and super().__eq__(other)


# Not `issubclass`, which for an abstract base class runs Python code.
_is_module_class = type.__subclasscheck__.__get__(flax_adapter.Node)
_is_variable_class = type.__subclasscheck__.__get__(flax_adapter.Variable)


def is_node(value: object) -> bool:
    is_one: bool = _is_variable_class(type(value)) or _is_module_class(type(value))
    return is_one


def is_value(value: Any) -> bool:
    """Whether nobody would ask if it is the same object, and not just an equal one."""
    cls = type(value)
    return all(map(is_value, value)) if cls is tuple else cls in ATOMS or cls is float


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


def is_unique(cls: type[object]) -> bool:
    """Whether a copy of an instance would not equal it."""
    return cls.__eq__ is object.__eq__


def has_attributes(cls: type) -> bool:
    return bool(cls.__dictoffset__ or flax_adapter.slot_names(cls))


def is_users_instance(value: object) -> bool:
    """Whether it has attributes that its owner may change, unlike a class, a dtype or a mesh."""
    cls = type(value)
    if cls in ATOMS or isinstance(value, type) or not has_attributes(cls):
        return False
    package = str(cls.__module__).partition(".")[0]
    return package not in ("builtins", "compat_engine", "flax", "jax", "jaxlib", "numpy")


def _has_own_comparison(value: object) -> bool:
    cls: Any = type(value)
    is_default = is_unique(cls) and cls.__hash__ is object.__hash__
    return not is_default and is_users_instance(value) and not isinstance(value, enum.Enum)


def _has_declared_fields(cls: type) -> bool:
    """As the classes of attrs and pydantic do, whose `==` takes 1 for 1.0 and for True."""
    is_declared = hasattr(cls, "__attrs_attrs__") or hasattr(cls, "__pydantic_validator__")
    return is_declared and not is_unique(cls)


def attributes(value: object) -> dict[str, object]:
    """What an object keeps in its `__dict__` and its slots."""
    slots = flax_adapter.slot_values(value)
    return {**vars(value), **slots} if type(value).__dictoffset__ else slots


def fingerprint(value: object, _open: tuple[int, ...] = ()) -> Hashable:
    """A hashable snapshot. Two are equal if a trace cannot tell the values apart."""
    cls: type = type(value)
    if cls in ATOMS or isinstance(value, (type, enum.Enum)):
        return cls, value
    if isinstance(value, _NUMBERS):
        return cls, repr(value)  # tells -0.0 from 0.0, and lets nan equal nan
    if id(value) in _open:
        return _open.index(id(value))
    inner = functools.partial(fingerprint, _open=(*_open, id(value)))
    if isinstance(value, (*_SEQUENCES, dict)):
        items = value.items() if isinstance(value, dict) else value
        own = attributes(value) if has_attributes(cls) else {}
        return cls, tuple(map(inner, (*items, *own.items()) if own else items))
    if isinstance(value, (set, frozenset)):
        return cls, frozenset(map(inner, value))
    if isinstance(value, bytearray):
        return cls, bytes(value)
    if isinstance(value, np.ndarray):
        return cls, value.dtype, value.shape, value.tobytes()
    if isinstance(value, jax_adapter.ARRAY_CLASSES) or is_node(value):
        return _ByIdentity(value)
    if is_record(cls):
        return _ByIdentity(value) if is_unique(cls) else cls, inner(attributes(value))
    if not _has_own_comparison(value):
        return _ByEquality(value)
    if not _has_declared_fields(cls):
        with contextlib.suppress(Exception):  # a class may refuse a hash with any error
            return _ByHash(value)
    # By Python's convention, what has `==` and no hash is a mutable value, such as a config.
    return cls, inner(attributes(value))


def fingerprints(values: Iterable[object]) -> list[Hashable]:
    """It spares a call for each atom, as most are."""
    return [(type(x), x) if type(x) in ATOMS else fingerprint(x) for x in values]


def show(snapshot: object) -> str:
    """A fingerprint as the value that it was taken of, cut short."""
    if isinstance(snapshot, _ByIdentity):
        value = snapshot.value
        if callable(value) and hasattr(value, "__name__"):
            return str(value.__name__)
        return reprlib.repr(value)
    if not isinstance(snapshot, tuple):
        return "..."  # a cycle
    cls, content = snapshot[:2]
    if not isinstance(cls, type):
        return show(cls)
    if issubclass(cls, _NUMBERS):
        return str(content)
    if issubclass(cls, _SEQUENCES) and len(content) <= 6:
        items = ", ".join(map(show, content))
        return f"[{items}]" if cls is list else f"({items})"
    if cls in ATOMS or issubclass(cls, (type, enum.Enum)):
        return show(_ByIdentity(content))
    return f"a {cls.__name__}"


def fields(snapshot: object) -> dict[str, Any] | None:
    """For the fingerprint of a config, a dict or a long list: those of its parts, by step."""
    if not isinstance(snapshot, tuple) or len(snapshot) != 2 or type(snapshot[1]) is not tuple:
        return None
    cls, content = snapshot
    if isinstance(cls, type) and issubclass(cls, dict):
        return {f"[{show(key)}]": value for _, (key, value) in content}
    if isinstance(cls, type) and issubclass(cls, _SEQUENCES):
        return {f"[{at}]": item for at, item in enumerate(content)} if len(content) > 6 else None
    if content[:1] == (dict,):
        return {f".{name}": value for _, ((_, name), value) in content[1]}
    return None


def is_opaque(value: object) -> bool:
    """Whether the value is compared by its type and `==` alone."""
    if isinstance(value, (*_SEQUENCES, dict, set, frozenset)):
        return False
    return isinstance(value, (type, enum.Enum)) or type(fingerprint(value)) is _ByEquality


def same(first: object, second: object) -> bool:
    return first is second or fingerprint(first) == fingerprint(second)


def _is_frozen_record(cls: Any) -> bool:
    return is_record(cls) and cls is not types.SimpleNamespace and cls.__dataclass_params__.frozen


def is_frozen(value: object) -> bool:
    """Whether the value holds no state, and its fingerprint can never change."""
    cls: type = type(value)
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
    return not (_has_own_comparison(value) or (callable(value) and holds_nodes(value)))


def copy_containers(value: Any) -> Any:
    """A copy that shares everything except plain lists, dicts and sets."""
    cls: type = type(value)
    if cls is dict:
        if ATOMS.issuperset(map(type, value.values())):
            return value.copy()
        return {key: copy_containers(item) for key, item in value.items()}
    if cls is list or cls is set or (cls is tuple and not is_frozen(value)):
        return cls(map(copy_containers, value))
    return value


def _contents(value: object, any_object: bool) -> list[object]:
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


def cell_contents(function: types.FunctionType) -> dict[str, object]:
    """The closure's variables that are bound."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


BARREN = (ATOMS - {types.FunctionType}) | {float}


def nearby(value: object, any_object: bool = False) -> Iterator[object]:
    """The value and what it holds, breadth first, without entering modules or Variables."""
    queue, seen = deque([value]), {id(value): value}
    while queue:
        yield (item := queue.popleft())
        if not is_node(item):
            for child in _contents(item, any_object):
                if type(child) not in BARREN and id(child) not in seen:
                    seen[id(child)] = child
                    queue.append(child)


def holds_nodes(value: object) -> bool:
    """Whether the value is or contains a module or a Variable."""
    return any(map(is_node, nearby(value)))
