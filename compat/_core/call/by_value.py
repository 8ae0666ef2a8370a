"""Handing plain containers on as JAX does: as copies, and each dict with its keys sorted."""

import functools
from typing import Any, NamedTuple

import jax

from compat._core.function import Function
from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import statics


class Copying(NamedTuple):
    """One call, when it is over."""

    originals: list[Any]
    """Each container and leaf of the arguments."""
    copies: list[Any]
    """What the function got in their place."""
    result: Any
    """As the function gave it."""


def _parts(tree: Any) -> list[Any]:
    """Each container and leaf, down to the modules and Variables."""
    found = []

    def is_node(part: object) -> bool:
        found.append(part)
        return statics.is_node(part)

    jax.tree.leaves(tree, is_node)
    return found


def copied(result: Any) -> Any:
    """The leaves of a Flax 0.10 `State` stay, so that an audit sees which were arguments."""

    def is_kept(part: object) -> bool:
        return statics.is_node(part) or flax_adapter.is_state_leaf(part)

    return jax.tree.map(lambda leaf: leaf, result, is_leaf=is_kept)


def call_by_value(function: Function, log: list[Copying], /, *args: Any, **kwargs: Any) -> Any:
    copies = jax.tree.map(lambda leaf: leaf, (args, kwargs), is_leaf=statics.is_node)
    parts = _parts(copies)
    result = function(*copies[0], **copies[1])
    log.append(Copying(_parts((args, kwargs)), parts, result))
    return copied(result)


class ByValue(flax_adapter.Method):
    """A transform takes the function out again, so that its caches and its messages go by that."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_by_value(self.function, [], *args, **kwargs)
