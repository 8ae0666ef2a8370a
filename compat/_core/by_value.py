"""Handing plain containers on as JAX does: as copies, and each dict with its keys sorted."""

import functools
from typing import Any, NamedTuple

import jax

from compat._core.function import Function
from compat_engine.adapters import flax_adapter
from compat_engine.objects import statics


class Copying(NamedTuple):
    """One call, when it is over."""

    arguments: list[Any]
    copies: list[Any]
    result: Any
    """As the function gave it."""


def is_shared(value: object) -> bool:
    return statics.is_node(value) or flax_adapter.is_state_leaf(value)


def copied(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, tree, is_leaf=is_shared)


def call_by_value(function: Function, log: list[Copying], /, *args: Any, **kwargs: Any) -> Any:
    own_args, own_kwargs = copied((args, kwargs))
    result = function(*own_args, **own_kwargs)
    copies = [*own_args, *map(own_kwargs.get, kwargs)]
    log.append(Copying([*args, *kwargs.values()], copies, result))
    return copied(result)


class ByValue(flax_adapter.Method):
    """A transform takes the function out again, so that its caches and its messages go by that."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_by_value(self.function, [], *args, **kwargs)
