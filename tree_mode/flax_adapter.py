"""Flax's private names, and what differs between its releases. Features are detected."""

import contextlib
import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, get_args, get_origin

from tree_mode.versions import require_supported_versions

require_supported_versions()

import flax.errors  # noqa: E402
import flax.nnx  # noqa: E402

# Typed loosely: which names exist depends on the release.
nnx: Any = flax.nnx
graphlib: Any = importlib.import_module(nnx.graph.register_graph_node_type.__module__)

Variable: Any = nnx.Variable
Node: Any = getattr(nnx, "Pytree", None) or nnx.Object
"""The base class of modules, `Rngs` and optimizers."""
TraceState: Any = nnx.tracers.TraceState
TraceContextError = flax.errors.TraceContextError

GRAPH_DEFS: tuple[type, ...] = tuple(
    get_origin(member) or member for member in get_args(nnx.GraphDef) or [nnx.GraphDef]
)
"""`GraphDef` is a class, or in some releases a union of generic classes."""

_set = object.__setattr__


class _Probe(nnx.Module):  # type: ignore[misc]
    pass


# Variables

_variable = Variable(0.0)
_VALUE = "_raw_value" if "_raw_value" in getattr(Variable, "__slots__", ()) else "raw_value"
_IN_SLOTS = _VALUE in getattr(Variable, "__slots__", ())
_OWN_FIELDS = (_VALUE, "_trace_state", "_var_metadata", "__dict__", "__weakref__")
_BLANKS = {_VALUE: None, "_trace_state": None}

STATE_HOLDS_VARIABLES = type(nnx.state([_variable])[0]) is Variable
"""From Flax 0.11 a `State` holds Variables. Before, it holds `VariableState` copies."""
FLAG_METADATA = frozenset(getattr(Variable, "required_metadata", ()))
SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")

raw_value: Callable[[Any], Any] = operator.attrgetter(_VALUE)


def raw_values(variables: Iterable[Any]) -> list[Any]:
    # From Python 3.12 a comprehension reads a slot twice as fast as `attrgetter` does.
    if _VALUE == "_raw_value":
        return [variable._raw_value for variable in variables]
    return [variable.raw_value for variable in variables]


def _set_value_in_dict(variable: Any, value: Any) -> None:
    _set(variable, _VALUE, value)


set_raw_value: Callable[[Any, Any], None] = (
    vars(Variable)[_VALUE].__set__ if _IN_SLOTS else _set_value_in_dict
)
"""Skips hooks and the trace check."""


def metadata(variable: Any) -> dict[str, Any]:
    """The metadata, possibly the Variable's own dict."""
    found: dict[str, Any] = variable._var_metadata if _IN_SLOTS else variable.get_metadata()
    return found


def metadata_views(variables: Iterable[Any]) -> list[dict[str, Any]]:
    """For each Variable a dict that holds its metadata, and nothing else that varies."""
    if _IN_SLOTS:
        return [variable._var_metadata for variable in variables]
    return list(map(operator.or_, map(vars, variables), repeat(_BLANKS)))


def set_metadata(variable: Any, items: dict[str, Any]) -> None:
    """Replace all metadata. The Variable may keep the dict."""
    if _IN_SLOTS:
        _set(variable, "_var_metadata", items)
    else:
        fields = vars(variable)
        own = {name: fields[name] for name in _BLANKS if name in fields}
        fields.clear()
        fields.update(own, **items)


def empty_variable(cls: type, level: Any) -> Any:
    variable: Any = object.__new__(cls)
    _set(variable, "_trace_state", level)
    return variable


@functools.cache
def slot_names(cls: Any) -> tuple[str, ...]:
    """The attributes that instances keep in slots, other than Flax's own."""
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member) and name not in _OWN_FIELDS
    )


def has_own_attributes(variable_class: type) -> bool:
    """Whether a Variable subclass can store something beside its value and its metadata."""
    uses_dict = _VALUE == "_raw_value" and variable_class.__dictoffset__ != 0
    return uses_dict or bool(slot_names(variable_class))


def own_attributes(variable: Any) -> dict[str, Any]:
    found = {}
    cls: Any = type(variable)
    for name in slot_names(cls):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(variable, name)
    if _IN_SLOTS and cls.__dictoffset__:
        found.update(vars(variable))
    return found


def state_leaf(variable: Any) -> Any:
    """What stands for the Variable in a `State`."""
    return variable if STATE_HOLDS_VARIABLES else variable.to_state()


def is_state_leaf_class(cls: type) -> bool:
    return issubclass(cls, Variable if STATE_HOLDS_VARIABLES else (Variable, nnx.VariableState))


def is_state_leaf(value: Any) -> bool:
    return is_state_leaf_class(type(value))


def leaf_value(leaf: Any) -> Any:
    return raw_value(leaf) if isinstance(leaf, Variable) else leaf.value


def partition_spec(variable: Any) -> Any:
    """The annotation, under any of its spellings and after logical axis rules, or None."""
    items = metadata(variable)
    names = next((items[key] for key in SHARDING_KEYS if items.get(key) is not None), None)
    if names is None or not isinstance(names, Iterable):
        return names
    probe = Variable.from_metadata(0.0, items | dict.fromkeys(SHARDING_KEYS, tuple(names)))
    return leaf_value(nnx.get_partition_spec(state_leaf(probe))) if len(tuple(names)) else None


# Modules

_STATE = next(name for name in vars(_Probe()) if name.endswith("__state"))
_DATA = "_pytree__nodes"
_ModuleState: Any = type(vars(_Probe())[_STATE])
_FLAGS = sorted(set(_ModuleState.__slots__) - {"_trace_state"})

STATE_KEY, DATA_KEY = _STATE, _DATA

Bookkeeping = tuple[Any, Any]
"""A module's flags, and Flax's record of which attributes are data."""


def module_flags(states: Sequence[Any]) -> list[Any]:
    """The flags of these state entries, in one list."""
    flags: list[Any] = []
    for name in _FLAGS:
        flags += map(operator.attrgetter(name), states)
    return flags


def split_module(module: Any) -> tuple[Bookkeeping, dict[Any, Any]]:
    attributes = vars(module).copy()
    state = attributes.pop(_STATE, None) or _ModuleState()
    return (
        tuple([getattr(state, name) for name in _FLAGS]),
        attributes.pop(_DATA, None),
    ), attributes


def data_names(bookkeeping: Bookkeeping, names: Iterable[Any]) -> frozenset[Any]:
    record = bookkeeping[1]
    if isinstance(record, Mapping):
        record = getattr(record, "_mapping", record)
        return frozenset(filter(record.get, names))
    return frozenset(record or ()).intersection(names)


def empty_module(cls: type, level: Any) -> Any:
    module: Any = object.__new__(cls)
    vars(module)[_STATE] = state = object.__new__(_ModuleState)
    state._trace_state = level
    return module


def fill_module(module: Any, bookkeeping: Bookkeeping, items: Iterable[tuple[Any, Any]]) -> None:
    flags, record = bookkeeping
    fields = vars(module)
    state = fields.get(_STATE) or _ModuleState()
    for name, flag in zip(_FLAGS, flags, strict=True):
        setattr(state, name, flag)
    fields.clear()
    fields[_STATE] = state
    if record is not None:
        fields[_DATA] = record
    fields.update(items)


def path_key(cls: type, key: Any) -> Any:
    """An attribute name as it appears in a state path: `nnx.List` items are ints there."""
    if isinstance(key, str) and key.isdigit() and getattr(cls, "_pytree__has_int_keys", False):
        return int(key)
    return key


def created_at(node: Any) -> Any:
    """The `TraceState` of the trace in which a module or Variable was made."""
    if isinstance(node, Variable):
        return node._trace_state
    state = vars(node).get(_STATE)
    return state._trace_state if state else TraceState()


def unsupported_reason(cls: type) -> str | None:
    """Why instances of a class that Flax treats as state cannot cross a transform."""
    if cls.__name__ == "HijaxVariable" and cls.__module__.startswith("flax."):
        return "hijax Variables are not supported. Create it with `hijax=False`"
    if cls in graphlib.GRAPH_REGISTRY and not issubclass(cls, Node):
        return "custom graph node types are not supported. Make it an `nnx.Module` or a pytree"
    return None


# Prefixes

PrefixMapping: Any = nnx.extract.PrefixMapping


def flax_tree_state(value: Any) -> Any:
    """The `State` of prefixes inside what `nnx.prefix` built in graph mode, or None."""
    return value.state if type(value) is getattr(nnx.extract, "TreeState", None) else None


# Flax's own switches

_SWITCHES: Sequence[Any] = [
    getattr(graphlib, name)
    for name in ("set_graph_mode", "set_graph_updates")
    if hasattr(graphlib, name)
]


@contextlib.contextmanager
def legacy_switches() -> Iterator[None]:
    """Hold Flax's switches at True, whatever its defaults are."""
    with contextlib.ExitStack() as stack:
        for switch in _SWITCHES:
            if not switch.current_value():
                stack.enter_context(switch(True))
        yield
