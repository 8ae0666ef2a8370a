"""Finding the modules and Variables that a function reaches without being passed them.

Only what the code can read counts: for `model.head.bias` that is one Variable, not the model.
"""

import functools
import inspect
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from compat._core.bytecode import Chain, uses
from tree_mode import flax_adapter, jax_adapter, statics
from tree_mode.layout import ATTRIBUTE, Flat, Layout
from tree_mode.walk import walk

_LIBRARIES = frozenset({"compat", "flax", "functools", "jax", "optax"})
_INERT = (types.ModuleType, type, int, float, str, *jax_adapter.ARRAY_CLASSES)
_MISSING = object()


def is_library_function(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Captures:
    def __init__(self, function: Any) -> None:
        self.values: dict[str, Any] = {}
        """By the expression that names each."""
        self.constants: list[Any] = []
        """The numbers, strings and arrays that it names and does not itself rebind."""
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[str] = []
        self._items: list[Any] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._empty: list[Any] = []
        self._in_containers = False
        self._searched: set[tuple[int, int]] = set()
        self._follow(getattr(function, "__name__", "self"), function, (), None)

    def are_current(self) -> bool:
        """Whether a new search is sure to find the same objects."""
        items = map(dict.get, self._dicts, self._keys)
        if (
            self._in_containers
            or any(self._empty)
            or not all(map(operator.is_, items, self._items))
        ):
            return False
        return not self._cells or all(_cell_value(cell) is value for cell, value in self._cells)

    def flatten(self) -> Flat:
        return walk(list(self.values.values()), list(self.values), [ATTRIBUTE] * len(self.values))

    def _look_up(self, namespace: dict[Any, Any], key: str) -> None:
        self._dicts.append(namespace)
        self._keys.append(key)
        self._items.append(namespace.get(key))

    def _keep(self, name: str, value: Any) -> None:
        while self.values.setdefault(name, value) is not value:
            name += "'"  # another function has its own variable of this name

    def _search(self, function: types.FunctionType, owner: tuple[str, Any] | None = None) -> None:
        """`owner` is the name and the object that a method is bound to."""
        key = id(function), id(owner[1]) if owner else 0
        if key in self._searched:
            return
        self._searched.add(key)
        code = function.__code__
        used = uses(code)
        if owner:
            has_self = code.co_argcount and "__class__" not in code.co_freevars  # not `super()`
            chains = used.locals.get(code.co_varnames[0], ()) if has_self else [()]
            self._follow_all(*owner, chains, None)
        if is_library_function(function):
            if not owner and (wrapped := _wrapped_by(function)) is not None:
                self._follow(function.__name__, wrapped, (), None)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not isinstance(value := _cell_value(cell), _INERT):
                self._cells.append((cell, value))
                self._follow_all(name, value, used.locals.get(name, ()), None)
            elif name not in used.assigned:
                self.constants.append(value)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._follow_all(name, value, used.locals.get(name, ()), function.__globals__)
        for name, chains in used.globals.items():
            if not isinstance(value := function.__globals__.get(name, 0), _INERT):
                self._look_up(function.__globals__, name)
                self._follow_all(name, value, chains, function.__globals__)
            elif name not in used.assigned:
                self.constants.append(value)

    def _follow_all(self, name: str, value: Any, chains: Iterable[Chain], home: Any) -> None:
        for chain in sorted(chains):
            self._follow(name, value, chain, home)

    def _follow(self, name: str, value: Any, chain: Chain, home: Any) -> None:
        """With a `home`, only the functions of the file with those globals are searched."""
        is_state = False
        for attribute in chain:
            cls = type(value)
            if issubclass(cls, (*_INERT, flax_adapter.Variable, types.FunctionType)):
                break
            if not cls.__dictoffset__ or issubclass(
                cls, (functools.partial, flax_adapter.nnx.State)
            ):
                break
            member = inspect.getattr_static(cls, attribute, _MISSING)
            member = member.fget if type(member) is property else member
            is_state = is_state or issubclass(cls, flax_adapter.Node)
            self._look_up(vars(value), attribute)
            if attribute in vars(value):
                name, value = f"{name}.{attribute}", vars(value)[attribute]
            elif isinstance(member, types.FunctionType) and (
                is_state or not is_library_function(member)
            ):
                return self._search(member, (name, value))
            elif member is _MISSING or hasattr(type(member), "__get__"):
                break
            elif statics.is_node(member):
                name, value = f"{name}.{attribute}", member
            else:
                return None  # a constant of the class
        if is_state or statics.is_node(value):
            self._keep(name, value)
        elif value is not None and not isinstance(value, _INERT):
            self._look_inside(name, value, home)
        return None

    def _look_inside(self, name: str, value: Any, home: Any) -> None:
        if isinstance(value, types.FunctionType):
            if home is None or value.__globals__ is home or "__wrapped__" in vars(value):
                self._search(value)
        elif isinstance(value, types.MethodType):
            if isinstance(value.__func__, types.FunctionType):
                self._search(value.__func__, (name, value.__self__))
            else:
                self._follow(name, value.__self__, (), home)
                self._follow(name, value.__func__, (), home)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values(), _wrapped_by(value)):
                self._follow(name, part, (), home)
        elif callable(value) and (wrapped := _wrapped_by(value)) is not None:
            self._follow(name, wrapped, (), home)
        elif not self._look_in_container(name, value, home) and isinstance(
            call := inspect.getattr_static(type(value), "__call__", None), types.FunctionType
        ):
            self._search(call, (name, value))

    def _look_in_container(self, name: str, value: Any, home: Any) -> bool:
        """Returns whether it holds modules or Variables."""
        if (id(value), -1) in self._searched:
            return False
        self._searched.add((id(value), -1))
        if type(value) in (list, dict) and not value:
            self._empty.append(value)
        held = list(statics.nearby(value))
        for item in held[1:]:
            if callable(item) and not statics.is_node(item) and not isinstance(item, _INERT):
                self._look_inside(name, item, home)
        if not any(map(statics.is_node, held)):
            return False
        self._in_containers = True
        layout, objects, _ = walk([value], [name], [ATTRIBUTE])
        for index in layout.outermost_nodes(layout.roots[0]):
            self._keep(layout.name(index), objects[index])
        return True


def stored_captures(layout: Layout) -> Iterator[tuple[Any, Captures]]:
    """Each function among the static values that captures something."""
    for function in layout.callables:
        if (captures := Captures(function)).values:
            yield function, captures


def _wrapped_by(value: Any) -> Any:
    return getattr(value, "__dict__", {}).get("__wrapped__")
