"""Flax's private names, and what differs between its releases. Features are detected."""

import contextlib
import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar, cast, get_args, get_origin

from compat_engine.adapters import access, jax_adapter
from compat_engine.adapters.versions import require_supported_versions

require_supported_versions()

import flax.core  # noqa: E402
import flax.errors  # noqa: E402
import flax.nnx  # noqa: E402
import jax  # noqa: E402
from flax.nnx import GraphDef as GraphDef  # noqa: E402

AnyState = flax.nnx.State[Any, Any]
Class = TypeVar("Class", bound=type)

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

_get, _set = object.__getattribute__, object.__setattr__


class _Probe(nnx.Module):  # type: ignore[misc]
    pass


# Variables

# Read off the classes: what a new Variable is depends on the `var_defaults` in force.
_VALUE = "_raw_value" if "_raw_value" in getattr(Variable, "__slots__", ()) else "raw_value"
_IN_SLOTS = _VALUE in getattr(Variable, "__slots__", ())
_HAS_METADATA_DICT = _IN_SLOTS or "_var_metadata" in inspect.get_annotations(Variable)
"""Otherwise the metadata are the Variable's own attributes."""
_OWN_FIELDS = (_VALUE, "_trace_state", "_var_metadata", "__dict__", "__weakref__")
_BLANKS = {_VALUE: None, "_trace_state": None}

VARIABLE_NAMESPACE = vars(inspect.getmodule(Variable))
"""The globals of the code that reads and writes Variables."""
VALUE_FIELD, TRACE_FIELD = _VALUE, "_trace_state"
METADATA_FIELD = "_var_metadata" if _HAS_METADATA_DICT else None
STATE_HOLDS_VARIABLES = VARIABLE_NAMESPACE.get("VariableState", Variable) is Variable
"""From Flax 0.11 a `State` holds Variables. Before, it holds `VariableState` copies."""
FLAG_METADATA = frozenset(getattr(Variable, "required_metadata", ()))
SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")

raw_value: Callable[[Any], Any] = operator.attrgetter(_VALUE)


def raw_values(variables: Iterable[Any]) -> list[Any]:
    # From Python 3.12 a comprehension reads a slot twice as fast as `attrgetter` does.
    if _VALUE == "_raw_value":
        return [variable._raw_value for variable in variables]
    return [variable.raw_value for variable in variables]


def set_raw_value(variable: object, value: object) -> None:
    """Skips hooks and the trace check."""
    _set(variable, _VALUE, value)


def metadata(variable: Any) -> dict[str, Any]:
    """The metadata, possibly the Variable's own dict."""
    found: dict[str, Any] = (
        variable._var_metadata if _HAS_METADATA_DICT else variable.get_metadata()
    )
    return found


def metadata_views(variables: Iterable[Any]) -> list[dict[str, Any]]:
    """For each Variable a dict that holds its metadata, and nothing else that varies."""
    if _HAS_METADATA_DICT:
        return [variable._var_metadata for variable in variables]
    return list(map(operator.or_, map(vars, variables), repeat(_BLANKS)))


def set_metadata(variable: object, items: dict[str, Any]) -> None:
    """Replace all metadata. The Variable may keep the dict."""
    if _HAS_METADATA_DICT:
        _set(variable, "_var_metadata", items)
    else:
        fields = vars(variable)
        own = {name: fields[name] for name in _BLANKS if name in fields}
        _set(variable, "__dict__", own | items)


TAKES_METADATA_BY_ASSIGNMENT = _VALUE == "raw_value"


def assign_metadata(variable: Any, name: str, value: object) -> None:
    """One entry, with Flax's own checks."""
    if TAKES_METADATA_BY_ASSIGNMENT:
        setattr(variable, name, value)
    else:
        variable.set_metadata(name, value)


def empty_variable(cls: type, level: object) -> Any:
    variable: Any = object.__new__(cls)
    _set(variable, "_trace_state", level)
    return variable


def _slot_names(cls: Any) -> tuple[str, ...]:
    """The attributes that instances keep in slots, other than Flax's own."""
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member) and name not in _OWN_FIELDS
    )


slot_names: Callable[[type], tuple[str, ...]] = functools.cache(_slot_names)


def has_own_attributes(variable_class: type) -> bool:
    """Whether a Variable subclass can store something beside its value and its metadata."""
    uses_dict = _VALUE == "_raw_value" and variable_class.__dictoffset__ != 0
    return uses_dict or bool(slot_names(variable_class))


def own_attributes(variable: object) -> dict[str, Any]:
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


_STATE_LEAVES = Variable if STATE_HOLDS_VARIABLES else (Variable, nnx.VariableState)


def is_state_leaf_class(cls: type) -> bool:
    return issubclass(cls, _STATE_LEAVES)


def is_state_leaf(value: object) -> bool:
    return issubclass(type(value), _STATE_LEAVES)


def leaf_class(leaf: Any) -> Any:
    """That of the Variable, or of the one that a leaf of a `State` stands for."""
    return type(leaf) if isinstance(leaf, Variable) else leaf.type


def leaf_value(leaf: Any) -> Any:
    access.note_read([leaf])
    return raw_value(leaf) if STATE_HOLDS_VARIABLES or isinstance(leaf, Variable) else leaf.value


def leaf_values(leaves: Iterable[Any]) -> list[Any]:
    """Outside any trace."""
    return raw_values(leaves) if STATE_HOLDS_VARIABLES else list(map(leaf_value, leaves))


FIELD_WITH_CHILDREN = {nnx.State: "_mapping", flax.core.FrozenDict: "_dict"}
"""The pytree nodes whose children are the values of a dict, each with its name."""


def partition_spec(variable: object) -> Any:
    """The annotation, under any of its spellings and after logical axis rules, or None."""
    items = metadata(variable)
    names = next((items[key] for key in SHARDING_KEYS if items.get(key) is not None), None)
    if names is None or not isinstance(names, Iterable):
        return names
    probe = Variable.from_metadata(0.0, items | dict.fromkeys(SHARDING_KEYS, tuple(names)))
    return leaf_value(nnx.get_partition_spec(state_leaf(probe))) if len(tuple(names)) else None


@functools.cache
def sharding_key() -> str:
    """The spelling of the annotation that this release reads."""
    for key in SHARDING_KEYS:
        probe = Variable.from_metadata(0.0, metadata(Variable(0.0)) | {key: ("axis",)})
        if key in metadata(probe) and leaf_value(nnx.get_partition_spec(state_leaf(probe))):
            break
    return key


def shards_eagerly(items: Mapping[str, Any]) -> bool:
    """Whether Flax would shard the value of a new Variable with this metadata."""
    default = getattr(flax.config, "flax_always_shard_variable", False)
    return bool(items.get("eager_sharding", default))


_REF_FLAGS = frozenset({"ref", "has_ref"})
HAS_REF_OPTION = "ref" in inspect.signature(Variable.__init__).parameters


def wants_ref(items: Mapping[str, Any]) -> bool:
    """Whether a Variable with this metadata keeps its value in a ref, unless that is abstract."""
    return any(map(items.get, _REF_FLAGS))


def store_in_ref(variable: object) -> None:
    value, items = raw_value(variable), metadata(variable)
    if not jax_adapter.is_ref(value):
        set_raw_value(variable, jax.tree.map(jax_adapter.new_ref, value))
    set_metadata(variable, items | dict.fromkeys(items.keys() & _REF_FLAGS, True))


# Modules

_STATE = next(name for name in vars(_Probe()) if name.endswith("__state"))
_DATA = _STATE.replace("__state", "__nodes")
_ModuleState: Any = type(vars(_Probe())[_STATE])
FLAGS = tuple(sorted(set(_ModuleState.__slots__) - {"_trace_state"}))
_FLAG_GETTERS = list(map(operator.attrgetter, FLAGS))

STATE_KEY, DATA_KEY = _STATE, _DATA

Bookkeeping = tuple[Any, Any]
"""A module's flags, and Flax's record of which attributes are data."""


def _record_that_del_edits() -> type | None:
    """The class of the data record, if `del` edits it in place. Otherwise it may be shared."""
    probe = _Probe()
    probe.attribute = 1
    record = vars(probe).get(_DATA, ())
    size = len(record)
    del probe.attribute
    return type(record) if len(record) < size else None


EDITED_RECORD = _record_that_del_edits()


def unshared(value: Any) -> Any:
    """A copy if it is a data record that Flax edits in place, and else the value."""
    return EDITED_RECORD(value) if EDITED_RECORD and type(value) is EDITED_RECORD else value


def module_flags(states: Sequence[object]) -> list[Any]:
    """The flags of these state entries, in one list."""
    flags: list[Any] = []
    for getter in _FLAG_GETTERS:
        flags += map(getter, states)
    return flags


def split_module(module: object) -> tuple[Bookkeeping, dict[Any, Any]]:
    attributes = vars(module).copy()
    state = attributes.pop(_STATE, None) or _ModuleState()
    return (
        tuple([getattr(state, name) for name in FLAGS]),
        unshared(attributes.pop(_DATA, None)),
    ), attributes


def data_names(bookkeeping: Bookkeeping, names: Iterable[object]) -> frozenset[Any]:
    record = bookkeeping[1]
    if isinstance(record, Mapping):
        record = getattr(record, "_mapping", record)
        return frozenset(filter(record.get, names))
    return frozenset(record or ()).intersection(names)


def empty_module(cls: type, level: object) -> Any:
    module: Any = object.__new__(cls)
    vars(module)[_STATE] = state = object.__new__(_ModuleState)
    state._trace_state = level
    return module


def fill_module(module: object, bookkeeping: Bookkeeping, items: Iterable[tuple[Any, Any]]) -> None:
    flags, record = bookkeeping
    fields = vars(module)
    state = fields.get(_STATE) or _ModuleState()
    for name, flag in zip(FLAGS, flags, strict=True):
        setattr(state, name, flag)
    fields.clear()
    fields[_STATE] = state
    if record is not None:
        fields[_DATA] = unshared(record)
    fields.update(items)


def module_maker(
    cls: type, bookkeeping: Bookkeeping, items: dict[Any, Any]
) -> Callable[[object], Any]:
    """`empty_module` and `fill_module` in one, for a given trace level, and faster."""
    fill_module(sample := empty_module(cls, None), bookkeeping, items.items())
    fields, new, assign = vars(sample).copy(), object.__new__, object.__setattr__
    flags = tuple(zip(FLAGS, bookkeeping[0], strict=True))

    def make(level: object) -> Any:
        own = fields.copy()
        own[_STATE] = state = new(_ModuleState)
        state._trace_state = level
        for name, flag in flags:
            setattr(state, name, flag)
        if EDITED_RECORD and _DATA in own:
            own[_DATA] = unshared(own[_DATA])
        module: Any = new(cls)
        assign(module, "__dict__", own)
        return module

    return make


mark_data: Callable[..., Any] | None = getattr(inspect.getmodule(Node), "data", None)
"""`nnx.data`, where there is one."""


def as_data_type(cls: Class) -> Class:
    """Have modules take instances as data, on the releases that tell data from static values."""
    if hasattr(nnx, "register_data_type"):
        nnx.register_data_type(cls)
    return cls


def _part_of_wrapper(name: str) -> Any:
    def get(self: Any) -> Any:
        function = self.__wrapped__
        return getattr(lambda *args, **kwargs: function(*args, **kwargs), name)

    return property(get)


class Method:
    """A wrapper that binds like a function, and passes for one once it is read from a class.

    `nnx.tabulate` finds methods with `inspect.isfunction`. It puts back what it found, so handing
    it a real function would cost the class the wrapper's own methods, such as `lower`.
    """

    _is_in_class = False

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is not None:
            return self._bound_to(instance)
        self._is_in_class = "__name__" in vars(self)
        return cast(Callable[..., Any], self)

    def _bound_to(self: Any, instance: object) -> Callable[..., Any]:
        return MethodType(self, instance)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType if self._is_in_class else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """The default goes by `__class__`."""
        return object.__new__, (type(self),), vars(self) | {"_is_in_class": False}

    __code__, __globals__, __closure__, __defaults__, __kwdefaults__ = map(
        _part_of_wrapper,
        ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"),
    )


def path_key(cls: type, key: object) -> Any:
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

        def _graph_node_flatten(self) -> Any:
            items, metadata = super()._graph_node_flatten()
            items = [(path_key(type(self), name), value) for name, value in items]
            return sorted(items, key=lambda item: (isinstance(item[0], str), item[0])), metadata

        def _graph_node_set_key(self, key: object, value: object) -> None:
            super()._graph_node_set_key(str(key), value)

        def _graph_node_pop_key(self, key: object) -> Any:
            return super()._graph_node_pop_key(str(key))

        def _graph_node_init(self, attributes: Any) -> None:
            self.__dict__.update((str(key), value) for key, value in attributes)


def mark_data_on_class(owner: type, name: str) -> None:
    record = getattr(owner, _DATA, None)
    if record is not None:
        marked = record | {name} if isinstance(record, frozenset) else record.update({name: True})
        setattr(owner, _DATA, marked)


def trace_state_of(node: object) -> Any:
    """The `TraceState` of the trace in which a module or Variable was made. None until it is."""
    try:
        holder = node if issubclass(type(node), Variable) else _get(node, _STATE)
        return _get(holder, "_trace_state")
    except AttributeError:
        return None


def created_at(node: object) -> Any:
    state = trace_state_of(node)
    return TraceState() if state is None else state


def checks_trace_level() -> bool:
    """Up to Flax 0.10.4, `TraceState.is_valid` always says yes."""
    foreign = TraceState()
    _set(foreign, "_jax_trace", None)
    return not foreign.is_valid()


def is_from_this_trace(state: Any) -> bool:
    return bool(state.jax_trace == nnx.tracers.current_jax_trace())


UNCHECKED_WRITERS = ("update_from_state", "copy_from") if _VALUE == "raw_value" else ()
"""The methods of a Variable that, up to Flax 0.12.0, may not ask `TraceState.is_valid`."""


def classes_with_outdated_pickles() -> set[type]:
    """The classes whose instances, as this Flax pickles them, the newest cannot load or use."""
    if _VALUE != "raw_value":
        return set()
    graph_defs: tuple[Any, ...] = () if hasattr(nnx, "Pytree") else GRAPH_DEFS
    subclasses = chain.from_iterable(base.__subclasses__() for base in graph_defs)
    leaf = VARIABLE_NAMESPACE.get("VariableState", Variable)
    return {Variable, leaf, _ModuleState, *graph_defs, *subclasses}


_WRITERS = frozenset(
    {"__setattr__", "__delattr__", "__setitem__", "_setattr", "copy_from", "update_from_state"}
    | {"set_value", "set_raw_value", "set_metadata", "del_metadata"}
    | {"_graph_node_set_key", "_graph_node_pop_key", "_graph_node_clear", "_graph_node_init"}
)


def is_writer(code: CodeType) -> bool:
    """Whether this function of Flax's changes its first argument."""
    is_setter = code.co_argcount == 2 and code.co_name in ("value", "raw_value")
    return is_setter or code.co_name in _WRITERS


def reads_values_unseen(code: CodeType) -> bool:
    """Whether Flax goes on to read this module's Variables without calling their methods."""
    return not STATE_HOLDS_VARIABLES and code.co_name == "_graph_node_flatten"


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

_CONTEXT = graphlib.GRAPH_CONTEXT
_HAS_PARTIAL_CACHE = hasattr(_CONTEXT, "tmp_static_cache")


def take_partial_cache() -> bool:
    """Whether `nnx.cached_partial` makes this call. It expects a transform to take its cache."""
    if _HAS_PARTIAL_CACHE and _CONTEXT.tmp_static_cache is not None:
        _CONTEXT.tmp_static_cache = None
        return True
    return False


_SWITCHES: Sequence[Any] = [
    getattr(graphlib, name)
    for name in ("set_graph_mode", "set_graph_updates")
    if hasattr(graphlib, name)
]


def switches_turned_off() -> list[str]:
    """Those that the program has turned off, as opposed to those that are off by default."""
    return [
        switch.__name__ for switch in _SWITCHES if switch.get_stack() and not switch.current_value()
    ]


@contextlib.contextmanager
def legacy_switches() -> Iterator[None]:
    """Hold Flax's switches at True, whatever its defaults are."""
    with contextlib.ExitStack() as stack:
        for switch in _SWITCHES:
            if not switch.current_value():
                stack.enter_context(switch(True))
        yield
