"""Where a Variable keeps its value and its metadata, and what stands for it in a `State`."""

import contextlib
import functools
import inspect
import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any, TypeVar

import flax.core
import flax.errors
import flax.nnx
import jax

from compat_engine.adapters import access, jax_adapter

T = TypeVar("T")

# Typed loosely: which names exist depends on the release.
nnx: Any = flax.nnx
Variable: Any = nnx.Variable

_set = object.__setattr__

# Read off the classes: what a new Variable is depends on the `var_defaults` in force.
VALUE_FIELD = "_raw_value" if "_raw_value" in getattr(Variable, "__slots__", ()) else "raw_value"
_IN_SLOTS = VALUE_FIELD in getattr(Variable, "__slots__", ())
_HAS_METADATA_DICT = _IN_SLOTS or "_var_metadata" in inspect.get_annotations(Variable)
"""Otherwise the metadata are the Variable's own attributes."""
_OWN_FIELDS = (VALUE_FIELD, "_trace_state", "_var_metadata", "__dict__", "__weakref__")
_BLANKS = {VALUE_FIELD: None, "_trace_state": None}

VARIABLE_NAMESPACE = vars(inspect.getmodule(Variable))
"""The globals of the code that reads and writes Variables."""
TRACE_FIELD = "_trace_state"
METADATA_FIELD = "_var_metadata" if _HAS_METADATA_DICT else None
STATE_HOLDS_VARIABLES = VARIABLE_NAMESPACE.get("VariableState", Variable) is Variable
"""From Flax 0.11 a `State` holds Variables. Before, it holds `VariableState` copies."""
FLAG_METADATA = frozenset(getattr(Variable, "required_metadata", ()))
SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")

raw_value: Callable[[Any], Any] = operator.attrgetter(VALUE_FIELD)


def raw_values(variables: Iterable[Any]) -> list[Any]:
    # From Python 3.12 a comprehension reads a slot twice as fast as `attrgetter` does.
    if VALUE_FIELD == "_raw_value":
        return [variable._raw_value for variable in variables]
    return [variable.raw_value for variable in variables]


def set_raw_value(variable: object, value: object) -> None:
    """Skips hooks and the trace check."""
    _set(variable, VALUE_FIELD, value)


def metadata(variable: Any) -> dict[str, Any]:
    """The metadata, possibly the Variable's own dict."""
    found: dict[str, object] = (
        variable._var_metadata if _HAS_METADATA_DICT else variable.get_metadata()
    )
    return found


def metadata_views(variables: Iterable[Any]) -> list[dict[str, object]]:
    """For each Variable a dict that holds its metadata, and nothing else that varies."""
    if _HAS_METADATA_DICT:
        return [variable._var_metadata for variable in variables]
    return list(map(operator.or_, map(vars, variables), repeat(_BLANKS)))


def set_metadata(variable: object, items: dict[str, object]) -> None:
    """Replace all metadata. The Variable may keep the dict."""
    if _HAS_METADATA_DICT:
        _set(variable, "_var_metadata", items)
    else:
        fields = vars(variable)
        own = {name: fields[name] for name in _BLANKS if name in fields}
        _set(variable, "__dict__", own | items)


TAKES_METADATA_BY_ASSIGNMENT = VALUE_FIELD == "raw_value"


def assign_metadata(variable: Any, name: str, value: object) -> None:
    """One entry, with Flax's own checks."""
    if TAKES_METADATA_BY_ASSIGNMENT:
        setattr(variable, name, value)
    else:
        variable.set_metadata(name, value)


def empty_variable(cls: type[T], level: object) -> T:
    variable = object.__new__(cls)
    _set(variable, "_trace_state", level)
    return variable


def new_variables(
    classes: Iterable[type],
    items: Iterable[dict[str, object]],
    values: Iterable[object],
    level: object,
) -> list[object]:
    """Each gets a shallow copy of its metadata."""
    variables: list[object] = list(map(object.__new__, classes))
    for name, contents in (
        (METADATA_FIELD or "__dict__", map(dict.copy, items)),
        (TRACE_FIELD, repeat(level)),
        (VALUE_FIELD, values),
    ):
        deque(map(_set, variables, repeat(name), contents), maxlen=0)
    return variables


def _slot_names(cls: type) -> tuple[str, ...]:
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
    uses_dict = VALUE_FIELD == "_raw_value" and variable_class.__dictoffset__ != 0
    return uses_dict or bool(slot_names(variable_class))


def slot_values(obj: object) -> dict[str, object]:
    found = {}
    for name in slot_names(type(obj)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    return found


def own_attributes(variable: object) -> dict[str, object]:
    found = slot_values(variable)
    return found | vars(variable) if _IN_SLOTS and type(variable).__dictoffset__ else found


def state_leaf(state: object) -> object:
    """What stands for the Variable or the array in a `State`."""
    return state if STATE_HOLDS_VARIABLES or not isinstance(state, Variable) else state.to_state()


_STATE_LEAVES = Variable if STATE_HOLDS_VARIABLES else (Variable, nnx.VariableState)


def is_variable(value: object) -> bool:
    """`isinstance` runs Python code for a subclass on the releases whose tracers can pass too."""
    return issubclass(type(value), Variable) or isinstance(value, Variable)


def is_state_leaf_class(cls: type) -> bool:
    return issubclass(cls, _STATE_LEAVES)


def is_state_leaf(value: object) -> bool:
    return issubclass(type(value), _STATE_LEAVES)


def to_variable(leaf: Any) -> object:
    """A leaf of a `State` as a Variable. Anything else is returned as it is."""
    is_copy = is_state_leaf(leaf) and not isinstance(leaf, Variable)
    return leaf.to_variable() if is_copy else leaf


def stands_for(leaf: Any, obj: object) -> bool:
    """Whether the leaf is what a `State` has for this Variable or array."""
    if STATE_HOLDS_VARIABLES or not isinstance(obj, Variable):
        return leaf is obj
    return type(leaf) is nnx.VariableState and (leaf.type, id(leaf.value)) == (
        type(obj),
        id(raw_value(obj)),
    )


def leaf_class(leaf: Any) -> Any:
    """That of the Variable, or of the one that a leaf of a `State` stands for."""
    return type(leaf) if isinstance(leaf, Variable) else leaf.type


def leaf_value(leaf: Any) -> Any:
    access.note_read([leaf])
    return raw_value(leaf) if STATE_HOLDS_VARIABLES or isinstance(leaf, Variable) else leaf.value


def unwrapped(value: object) -> Any:
    """The value of a Variable or of a leaf of a `State`. Anything else is returned as it is."""
    return leaf_value(value) if is_state_leaf(value) else value


def partition_spec(variable: object) -> object:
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


@functools.cache
def constructors_sharding_key() -> str:
    """What this Flax's constructor makes of `sharding=`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        probe = Variable(0.0, sharding=("axis",), eager_sharding=False)
    return next(key for key in SHARDING_KEYS if key in probe.get_metadata())


HAS_EAGER_SHARDING = hasattr(flax.config, "flax_always_shard_variable")


def shards_eagerly(items: Mapping[str, object]) -> bool:
    """Whether Flax would shard the value of a new Variable with this metadata."""
    default = getattr(flax.config, "flax_always_shard_variable", False)
    return bool(items.get("eager_sharding", default))


_REF_FLAGS = frozenset({"ref", "has_ref"})
HAS_REF_OPTION = "ref" in inspect.signature(Variable.__init__).parameters


def wants_ref(items: Mapping[str, object]) -> bool:
    """Whether a Variable with this metadata keeps its value in a ref, unless that is abstract."""
    return any(map(items.get, _REF_FLAGS))


def store_in_ref(variable: object) -> None:
    value, items = raw_value(variable), metadata(variable)
    if not jax_adapter.is_ref(value):
        set_raw_value(variable, jax.tree.map(jax_adapter.new_ref, value))
    set_metadata(variable, items | dict.fromkeys(items.keys() & _REF_FLAGS, True))


_STORAGE_FLAGS = FLAG_METADATA & {"hijax", "ref"}


def take_metadata(variable: object, leaf: Any) -> None:
    """Give a Variable the metadata of a leaf of a `State`, but keep how its value is stored."""
    own, items = metadata(variable), {**leaf.get_metadata()}
    for key in _STORAGE_FLAGS:
        items[key] = own[key]
    set_metadata(variable, items)
