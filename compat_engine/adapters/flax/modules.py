"""What Flax keeps in a module: its flags, and its record of which attributes are data."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar, cast

import jax

from compat_engine.adapters import jax_adapter
from compat_engine.adapters.flax.variables import Variable, nnx

T = TypeVar("T")
Class = TypeVar("Class", bound=type)

_new, _set = object.__new__, object.__setattr__

Node: Any = getattr(nnx, "Pytree", None) or nnx.Object
"""The base class of modules, `Rngs` and optimizers."""


class _Probe(nnx.Module):  # type: ignore[misc]
    pass


STATE_KEY = next(name for name in vars(_Probe()) if name.endswith("__state"))
DATA_KEY = STATE_KEY.replace("__state", "__nodes")
ModuleState: Any = type(vars(_Probe())[STATE_KEY])
FLAGS = tuple(sorted(set(ModuleState.__slots__) - {"_trace_state"}))
_FLAG_GETTERS = list(map(operator.attrgetter, FLAGS))


class Bookkeeping(NamedTuple):
    """What Flax keeps in a module beside its attributes."""

    flags: tuple[object, ...]
    record: Any
    """Which attributes are data."""


def _record_that_del_edits() -> type | None:
    """The class of the data record, if `del` edits it in place. Otherwise it may be shared."""
    probe = _Probe()
    probe.attribute = 1
    record = vars(probe).get(DATA_KEY, ())
    size = len(record)
    del probe.attribute
    return type(record) if len(record) < size else None


EDITED_RECORD = _record_that_del_edits()


def unshared(value: Any) -> object:
    """A copy if it is a data record that Flax edits in place, and else the value."""
    return EDITED_RECORD(value) if EDITED_RECORD and type(value) is EDITED_RECORD else value


def module_flags(states: Sequence[object]) -> list[object]:
    """The flags of these state entries, in one list."""
    flags: list[object] = []
    for getter in _FLAG_GETTERS:
        flags += map(getter, states)
    return flags


def split_module(module: object) -> tuple[Bookkeeping, dict[Any, Any]]:
    attributes = vars(module).copy()
    state = attributes.pop(STATE_KEY, None) or ModuleState()
    flags = tuple([getattr(state, name) for name in FLAGS])
    record = unshared(attributes.pop(DATA_KEY, None))
    return tuple.__new__(Bookkeeping, (flags, record)), attributes  # spares a frame


def data_names(bookkeeping: Bookkeeping, names: Iterable[object]) -> frozenset[object]:
    record = bookkeeping.record
    if isinstance(record, Mapping):
        record = getattr(record, "_mapping", record)
        return frozenset(filter(record.get, names))
    return frozenset(record or ()).intersection(names)


def empty_module(cls: type[T], level: object) -> T:
    module = object.__new__(cls)
    vars(module)[STATE_KEY] = state = object.__new__(ModuleState)
    state._trace_state = level
    return module


def fill_module(module: object, bookkeeping: Bookkeeping, items: Iterable[tuple[Any, Any]]) -> None:
    flags, record = bookkeeping
    fields = vars(module)
    state = fields.get(STATE_KEY) or ModuleState()
    for name, flag in zip(FLAGS, flags, strict=True):
        setattr(state, name, flag)
    fields.clear()
    fields[STATE_KEY] = state
    if record is not None:
        fields[DATA_KEY] = unshared(record)
    fields.update(items)


ModuleMaker = Callable[[object], object]
"""Makes a module for a trace level."""


def module_maker(
    cls: type, bookkeeping: Bookkeeping, items: Iterable[tuple[object, object]]
) -> ModuleMaker:
    """`empty_module` and `fill_module` in one, from a dict that only has to be copied."""
    fields: dict[object, object] = {STATE_KEY: None}
    if bookkeeping.record is not None:
        fields[DATA_KEY] = bookkeeping.record
    fields.update(items)
    flags = tuple(zip(FLAGS, bookkeeping.flags, strict=True))

    def make(level: object) -> object:
        own = fields.copy()
        own[STATE_KEY] = state = _new(ModuleState)
        state._trace_state = level
        for name, flag in flags:
            setattr(state, name, flag)
        if EDITED_RECORD and DATA_KEY in own:
            own[DATA_KEY] = unshared(own[DATA_KEY])
        module: object = _new(cls)
        _set(module, "__dict__", own)
        return module

    return make


mark_data: Callable[..., object] | None = getattr(inspect.getmodule(Node), "data", None)
"""`nnx.data`, where there is one."""


def as_data(value: object) -> object:
    return mark_data(value) if mark_data else value


def _is_state(value: object) -> bool:
    return isinstance(value, (Node, Variable, *jax_adapter.ARRAY_CLASSES))


def holds_state(value: object) -> bool:
    return any(map(_is_state, jax.tree.leaves(value, is_leaf=_is_state)))


def set_attribute(module: object, name: str, value: object) -> None:
    """Assign, even if the attribute was static and the value holds state."""
    setattr(module, name, as_data(value) if holds_state(value) else value)


def as_data_type(cls: Class) -> Class:
    """Have modules take instances as data, on the releases that tell data from static values."""
    if hasattr(nnx, "register_data_type"):
        nnx.register_data_type(cls)
    return cls


def _part_of_wrapper(name: str) -> property:
    def get(self: Any) -> object:
        function = self.__wrapped__
        return getattr(lambda *args, **kwargs: function(*args, **kwargs), name)

    return property(get)


class Method:
    """A wrapper that binds like a function, and passes for one once it is read from a class.

    `nnx.tabulate` finds methods with `inspect.isfunction`. It puts back what it found, so handing
    it a real function would cost the class the wrapper's own methods, such as `lower`.
    """

    _is_in_class = False

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        if instance is not None:
            return self._bound_to(instance)
        self._is_in_class = "__name__" in vars(self)
        return cast(Callable[..., Any], self)

    def _bound_to(self: Any, instance: object) -> Callable[..., object]:
        return MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType if self._is_in_class else type(self)

    def __reduce__(self) -> tuple[object, ...]:
        """The default goes by `__class__`."""
        return object.__new__, (type(self),), vars(self) | {"_is_in_class": False}

    __code__, __globals__, __closure__, __defaults__, __kwdefaults__ = map(
        _part_of_wrapper,
        ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"),
    )

    if sys.version_info >= (3, 14):  # where `update_wrapper` leaves out `__annotations__`

        def __getattr__(self, name: str) -> object:
            if name == "__annotations__" and "__wrapped__" in vars(self):
                return vars(self)["__wrapped__"].__annotations__
            return object.__getattribute__(self, name)


def path_key(cls: type, key: T) -> T | int:
    """An attribute name as it appears in a state path: `nnx.List` items are ints there."""
    if isinstance(key, str) and key.isdigit() and getattr(cls, "_pytree__has_int_keys", False):
        return int(key)
    return key


def forget_attribute(module: object, name: str) -> None:
    """Remove an attribute along with its data flag, which some releases would keep."""
    fields = vars(module)
    fields.pop(name, None)
    record = fields.get(DATA_KEY)
    if isinstance(record, frozenset):
        fields[DATA_KEY] = record - {name}
    elif record is not None and name in record:
        fields[DATA_KEY] = type(record)({k: v for k, v in record.items() if k != name})


class NumberedModule(nnx.Module):  # type: ignore[misc]
    """A module whose attributes "0", "1", ... are the ints 0, 1, ... in state paths."""

    _pytree__has_int_keys = True

    if not hasattr(Node, "_pytree__has_int_keys"):

        def _graph_node_flatten(self) -> object:
            items, metadata = super()._graph_node_flatten()
            items = [(path_key(type(self), name), value) for name, value in items]
            return sorted(items, key=lambda item: (isinstance(item[0], str), item[0])), metadata

        def _graph_node_set_key(self, key: object, value: object) -> None:
            super()._graph_node_set_key(str(key), value)

        def _graph_node_pop_key(self, key: object) -> object:
            return super()._graph_node_pop_key(str(key))

        def _graph_node_init(self, attributes: Iterable[tuple[object, object]]) -> None:
            self.__dict__.update((str(key), value) for key, value in attributes)


def mark_data_on_class(owner: type, name: str) -> None:
    record = getattr(owner, DATA_KEY, None)
    if record is not None:
        marked = record | {name} if isinstance(record, frozenset) else record.update({name: True})
        setattr(owner, DATA_KEY, marked)
