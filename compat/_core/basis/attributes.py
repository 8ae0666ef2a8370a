"""What kind of thing an object is, and where it keeps its attributes."""

import argparse
import functools
import threading
import types
from typing import Any

from compat._core.basis import links
from compat._core.basis.links import Fetch
from compat._core.basis.origins import hides_its_state, is_users_class, is_users_code
from compat._core.basis.summaries import INERT
from compat_engine.adapters import flax_adapter
from compat_engine.objects import statics
from compat_engine.plan.contents import CONTAINERS


def is_inert(value: object) -> bool:
    try:
        return type(value) is object or issubclass(type(value), INERT)
    except TypeError:  # its metaclass has no hash
        return False


def is_function_like(value: object) -> bool:
    return callable(value) and not issubclass(type(value), type)


def has_dict(cls: type) -> bool:
    return bool(cls.__dictoffset__) or issubclass(cls, threading.local)


def behaviour(cls: type) -> list[type]:
    """The classes whose methods may read an instance's attributes."""
    if cls in (types.SimpleNamespace, argparse.Namespace):
        return []
    return [
        base
        for base in cls.__mro__
        if base.__module__ not in ("abc", "typing") and base is not object
    ]


def is_users_holder(owner: Any) -> bool:
    """A function, file, class or object of the user's."""
    cls = type(owner)
    if cls is types.FunctionType or issubclass(cls, types.ModuleType):
        return is_users_code(owner.__globals__ if cls is types.FunctionType else vars(owner))
    if issubclass(cls, type):
        return is_users_class(owner)
    return not (is_value(cls) or hides_its_state(cls))


def is_value(cls: type) -> bool:
    is_record = statics.is_record(cls) and not statics.is_unique(cls)
    return is_record or issubclass(cls, (*CONTAINERS, functools.partial))


def attribute_names(obj: object) -> list[str]:
    cls = type(obj)
    if issubclass(cls, type):
        return list(vars(obj))
    if issubclass(cls, flax_adapter.Variable):
        return list(flax_adapter.own_attributes(obj))
    names = list(vars(obj)) if has_dict(cls) else []
    bookkeeping = flax_adapter.STATE_KEY, flax_adapter.DATA_KEY
    return [name for name in (*names, *flax_adapter.slot_names(cls)) if name not in bookkeeping]


def attribute_fetch(obj: object, name: str) -> Fetch:
    if issubclass(type(obj), type):
        return links.CLASS_ATTRIBUTE
    return links.SLOT if name in flax_adapter.slot_names(type(obj)) else links.ATTRIBUTE


def stored_in(owner: Any, key: Any, is_attribute: bool) -> Fetch | None:
    """How to get an item or an attribute that is there, unless code could stand in between."""
    cls = type(owner)
    if not is_attribute:
        if cls is list or cls is tuple:
            return links.INDEX if isinstance(key, int) and -len(owner) <= key < len(owner) else None
        return links.ITEM if cls is dict and key in owner else None
    is_plain = type(_member(cls, "__getattribute__")) is types.WrapperDescriptorType
    if not (is_plain and cls.__dictoffset__) or issubclass(cls, (type, flax_adapter.Variable)):
        return None
    is_stored = key in vars(owner) and not hasattr(type(_member(cls, key)), "__set__")
    return links.ATTRIBUTE if is_stored else None


def _member(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
