"""Turning the modules inside a callable into hidden arguments."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from tree_mode import statics
from tree_mode.errors import ArgumentError


class Lifted(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def lift(target: Any) -> Lifted:
    """Split a callable into a function that holds no modules, and arguments that it was given."""
    if not callable(target):
        raise ArgumentError(
            f"Expected a function or a callable module, not a {type(target).__name__}. "
            "Options are passed by keyword."
        )
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while not isinstance(target, (types.FunctionType, type)) and statics.holds_nodes(target):
        if isinstance(target, functools.partial):
            target, args, kwargs = target.func, target.args + args, target.keywords | kwargs
        elif isinstance(target, types.MethodType):
            target, args = target.__func__, (target.__self__, *args)
        else:
            target, args = type(target).__call__, (target, *args)
    return Lifted(target, args, kwargs)


class Bound(functools.partial[Any]):
    """A transformed function with its first arguments. Stored in a module, it shows them."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        found = getattr(self.func, name)
        if name not in ("lower", "trace", "eval_shape"):
            return found

        def stage(*args: Any, **kwargs: Any) -> Any:
            made = found(*self.args, *args, **self.keywords | kwargs)
            return made if name == "eval_shape" else made.given(self.args, self.keywords)

        return stage

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self


def signature_of(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None
