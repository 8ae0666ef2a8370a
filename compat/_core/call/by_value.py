"""Handing plain containers on as JAX does: as copies, and each dict with its keys sorted."""

import functools

import jax

from compat._core.call.observer import TraceObserver
from compat._core.function import Function
from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import statics


def copied(result: object) -> object:
    """The leaves of a Flax 0.10 `State` stay, so that an audit sees which were arguments."""

    def is_kept(part: object) -> bool:
        return statics.is_node(part) or flax_adapter.is_state_leaf(part)

    return jax.tree.map(lambda leaf: leaf, result, is_leaf=is_kept)


def call_by_value(
    function: Function, listener: TraceObserver, /, *args: object, **kwargs: object
) -> object:
    run = listener.copying(function, args, kwargs)
    args, kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs), is_leaf=statics.is_node)
    return copied(run(*args, **kwargs))


class ByValue(flax_adapter.Method):
    """A transform takes the function out again, so that its caches and its messages go by that."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return call_by_value(self.function, TraceObserver(), *args, **kwargs)
