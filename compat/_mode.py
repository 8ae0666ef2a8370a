"""The two switches that choose the mode. This module imports no JAX."""

import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar, cast

from tree_mode.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])

_WORDS = dict.fromkeys(("1", "true", "yes", "on", ""), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} takes True or False, not {value!r}.")


class _Switch:
    _variable: ClassVar[ContextVar[bool | None]]
    _environment_name: ClassVar[str]

    def __init__(self, value: bool, /) -> None:
        require_bool(f"`{type(self).__name__}`", value)
        self._value = value
        # It takes effect at once, as a statement. A block or a decorator takes that over.
        self._previous = [self._variable.get()]
        self._is_statement = True
        self._variable.set(value)

    @classmethod
    def current_value(cls) -> bool:
        """The context's value, or else the environment's, or else True."""
        value = cls._variable.get()
        if value is not None:
            return value
        word = os.environ.get(cls._environment_name, "")
        value = _WORDS.get(word.strip().lower())
        if value is None:
            raise ArgumentError(f"{cls._environment_name} must be true or false, not {word!r}.")
        return value

    def __enter__(self) -> None:
        if not self._is_statement:
            self._previous.append(self._variable.get())
        self._is_statement = False
        self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.set(self._previous.pop())

    def __call__(self, function: F) -> F:
        if self._is_statement:
            self._is_statement = False
            self.__exit__()
        switch, value = type(self), self._value

        @functools.wraps(function)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with switch(value):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def await_in_mode(*args: Any, **kwargs: Any) -> Any:
            with switch(value):
                return await function(*args, **kwargs)

        return cast(F, await_in_mode if inspect.iscoroutinefunction(function) else in_mode)


class set_graph_mode(_Switch):
    """Choose graph mode (True) or tree mode (False), as a statement, a block or a decorator."""

    _variable = ContextVar("graph_mode", default=None)
    _environment_name = "COMPAT_GRAPH_MODE"


class set_graph_updates(_Switch):
    """In graph mode, choose legacy (True) or shared (False). Used like `set_graph_mode`."""

    _variable = ContextVar("graph_updates", default=None)
    _environment_name = "COMPAT_GRAPH_UPDATES"
