"""The ways in which one object leads to another, or to a summary of itself."""

import dataclasses
import gc
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from compat._core.captures import summaries
from compat._core.captures.summaries import SEQUENCES, members, plain_base
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import statics

MISSING = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Fetch:
    """It looks at what is stored, and calls no property."""

    many: Callable[[Sequence[Any], Sequence[Any]], Iterable[object]]
    """From owners and keys to values. It takes whole lists, since checks run at every call."""
    label: str = "{owner}"
    """How the user would write the value."""
    is_summary: bool = False
    """The value is made for the purpose, and is compared by `==`. Others are by identity."""
    is_content: bool = False
    """The value is a part of its owner, and not of the code around it."""
    snapshot: Callable[[Any], object] | None = None
    """From a summary that can change, what is kept to compare with."""
    in_c: tuple[bool, str | None] | None = None
    """For the extension: whether the key is an item's, and in which attribute of the owner."""

    def one(self, owner: object, key: object = None) -> Any:
        return next(iter(self.many((owner,), (key,))))

    def if_any(self, owner: object, key: object) -> object:
        try:
            return self.one(owner, key)
        except Exception:  # the owner may be of any kind
            return MISSING


class Route(NamedTuple):
    """How an object was first reached. It holds no object on the way."""

    before: "Route | None"
    label: str
    key: object = None

    def __str__(self) -> str:
        routes = [self]
        while (before := routes[-1].before) and "{owner}" in routes[-1].label:
            routes.append(before)
        name = ""
        for route in reversed(routes):
            name = route.label.format(owner=name, key=route.key)
        return name


class Link(NamedTuple):
    owner: int
    """Its `id`."""
    fetch: Fetch
    key: object
    value: object
    route: Route


def _each(function: Callable[[Any, Any], object]) -> Callable[..., Iterable[object]]:
    return lambda owners, keys: map(function, owners, keys)


def _keyless(function: Callable[[Any], object]) -> Callable[..., Iterable[object]]:
    return lambda owners, _: map(function, owners)


def _items(owners: Iterable[Any], keys: Sequence[object]) -> Iterable[object]:
    return map(dict.get, owners, keys, repeat(MISSING))


def _field(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return MISSING


def _cell(function: Any, name: str) -> object:
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:
        return MISSING


def defaults(function: types.FunctionType) -> dict[str, object]:
    code = function.__code__
    names, values = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    return dict(zip(names[::-1], values[::-1], strict=False)) | (function.__kwdefaults__ or {})


def _index(sequence: object, at: int) -> object:
    try:
        return plain_base(sequence).__getitem__(sequence, at)
    except IndexError:
        return MISSING


def _outline(container: object) -> object:
    if issubclass(type(container), SEQUENCES):
        return type(container), plain_base(container).__len__(container)
    return type(container), members(container)


def _module_names(obj: object) -> list[str]:
    return [name for name, value in vars(obj).items() if statics.is_node(value)]


_globals = operator.attrgetter("__globals__")
_FIELD, _ITEM = False, True
_DOT, _BRACKETS = "{owner}.{key}", "{owner}[{key!r}]"

ATTRIBUTE = Fetch(
    lambda owners, keys: _items(map(vars, owners), keys),
    _DOT,
    is_content=True,
    in_c=(_ITEM, "__dict__"),
)
SLOT = Fetch(_each(_field), _DOT, is_content=True, in_c=(_FIELD, None))
ITEM = Fetch(_items, _BRACKETS, is_content=True, in_c=(_ITEM, None))
INDEX = Fetch(_each(_index), _BRACKETS, is_content=True)
MEMBER = Fetch(lambda _, keys: keys, "<a member of {owner}>", is_content=True)
"""Goes with an `OUTLINE`, which shows that the member is still there."""
PROXIED = Fetch(_keyless(lambda proxy: gc.get_referents(proxy)[0]), is_content=True)
VALUE = Fetch(
    lambda variables, _: flax_adapter.raw_values(variables),
    is_content=True,
    in_c=(_FIELD, flax_adapter.VALUE_FIELD),
)

TYPE = Fetch(_keyless(type))
CLASS_ATTRIBUTE = Fetch(_each(lambda cls, name: vars(cls).get(name, MISSING)), _DOT)
BASE = Fetch(_each(lambda cls, at: cls.__bases__[at]))
PART = Fetch(_each(_field), in_c=(_FIELD, None))
"""A field of a function, a method, a partial or a descriptor."""
BOUND = Fetch(_each(_field), "self", in_c=(_FIELD, None))
REFERENT = Fetch(_keyless(lambda reference: reference()), "{owner}()")
CONTEXT_VALUE = Fetch(_keyless(lambda variable: variable.get(MISSING)), "{owner}.get()")
GLOBAL = Fetch(
    lambda functions, names: _items(map(_globals, functions), names),
    "{key}",
    in_c=(_ITEM, "__globals__"),
)
NAMED_ITEM = Fetch(_items, "{key}", in_c=(_ITEM, None))
"""A global of code whose function was not found."""
CELL = Fetch(_each(_cell), "{key}")
DEFAULT = Fetch(_each(lambda function, name: defaults(function).get(name, MISSING)), "{key}")

OUTLINE = Fetch(_keyless(_outline), is_summary=True, is_content=True)
ATOMS = Fetch(lambda owners, _: owners, is_summary=True, is_content=True, snapshot=summaries.Atoms)
NO_MODULE = Fetch(_keyless(summaries.may_hold_module), is_summary=True)
MODULE_NAMES = Fetch(_keyless(_module_names), is_summary=True)
NAMES = Fetch(lambda owners, _: map(tuple, map(vars, owners)), is_summary=True, is_content=True)
BYTES = Fetch(lambda owners, _: owners, is_summary=True, is_content=True, snapshot=summaries.Bytes)
METADATA = Fetch(
    lambda variables, _: flax_adapter.metadata_views(variables),
    is_summary=True,
    is_content=True,
    snapshot=statics.copy_containers,
)
METADATUM = Fetch(_each(lambda v, key: flax_adapter.metadata(v)[key]), _DOT, is_content=True)
SHAPE = Fetch(
    lambda variables, _: map(jax_adapter.describe, flax_adapter.raw_values(variables)),
    is_summary=True,
    is_content=True,
)
PLACES = {GLOBAL, NAMED_ITEM, CELL, DEFAULT, CONTEXT_VALUE, ATTRIBUTE, SLOT, CLASS_ATTRIBUTE}
PLACES |= {PART, ITEM, INDEX, MODULE_NAMES, OUTLINE, NO_MODULE}
"""Those through which an assignment can show."""
