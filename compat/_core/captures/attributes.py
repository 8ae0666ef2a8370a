"""Where an object keeps its attributes."""

import threading
import types
from typing import Any

from compat._core.captures import links
from compat._core.captures.links import Fetch
from compat_engine.adapters import flax as flax_adapter


def has_dict(cls: type) -> bool:
    return bool(cls.__dictoffset__) or issubclass(cls, threading.local)


def names(obj: object) -> list[str]:
    cls = type(obj)
    if issubclass(cls, type):
        return list(vars(obj))
    if issubclass(cls, flax_adapter.Variable):
        return list(flax_adapter.own_attributes(obj))
    stored = list(vars(obj)) if has_dict(cls) else []
    bookkeeping = flax_adapter.STATE_KEY, flax_adapter.DATA_KEY
    return [name for name in (*stored, *flax_adapter.slot_names(cls)) if name not in bookkeeping]


def fetch_of(obj: object, name: str) -> Fetch:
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
