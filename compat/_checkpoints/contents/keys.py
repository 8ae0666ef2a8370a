"""Paths in a checkpoint."""

import re

Key = tuple[str, ...]
"""A path with every step as text, since some formats keep integers and others do not."""

VALUE = "value"
"""The step into a Variable. A stored `State` has it, and a pure dict does not."""
WRAPPER = ("args", "0")
"""The steps into a stored transform of a layer. An optimizer's state repeats them."""


def without_value(key: Key) -> Key:
    return key[:-1] if key[-1:] == (VALUE,) and len(key) > 1 else key


def without_wrappers(key: Key) -> Key:
    steps: list[str] = []
    for step in key:
        steps.append(step)
        if tuple(steps[-2:]) == WRAPPER:
            del steps[-2:]
    return tuple(steps)


def show(key: Key) -> str:
    return "/".join(without_value(key))


def split(key: Key) -> Key:
    """A flat mapping has whole paths as its keys, joined by slashes or dots."""
    return tuple(re.split("[/.]", "/".join(key))) if key else ()


def after(prefix: Key, key: Key) -> Key | None:
    """The rest of the key, however either is joined. None if it does not start so."""
    if key[: len(prefix)] == prefix:
        return key[len(prefix) :]
    prefix, key = split(prefix), split(key)
    return key[len(prefix) :] if key[: len(prefix)] == prefix else None
