"""Giving a context variable a value for as long as a function's own code runs."""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar, cast

from compat._core.function import Function

T = TypeVar("T")


class _Scope(Generic[T]):
    """The value inside one call. A generator keeps it between its steps."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer = self._variable.get()
        self._variable.set(self._value)
        try:
            yield
        finally:
            self._value = self._variable.get()
            self._variable.set(outer)


def setting(variable: ContextVar[T], value: T, function: Function) -> Function:
    """The function may also be a coroutine, or a generator of either kind."""
    # A `TransformedModule`, which cannot be imported without JAX.
    if isinstance(function, functools.partial) and hasattr(type(function), "decorated"):
        layer: Any = function
        decorate = functools.partial(setting, variable, value)
        return cast(Function, layer.decorated(decorate, variable.name, value))

    def call(*args: object, **kwargs: object) -> object:
        with _Scope(variable, value).entered():
            return function(*args, **kwargs)

    async def wait(*args: object, **kwargs: object) -> object:
        with _Scope(variable, value).entered():
            return await function(*args, **kwargs)

    def generate(*args: object, **kwargs: object) -> Generator[object, object, object]:
        scope, inner = _Scope(variable, value), function(*args, **kwargs)
        resume: Callable[[], object] = inner.__next__
        while True:
            try:
                with scope.entered():
                    item = resume()
            except StopIteration as end:
                return end.value
            try:
                resume = functools.partial(inner.send, (yield item))
            except BaseException as error:  # also the `GeneratorExit` of `close`
                resume = functools.partial(inner.throw, error)

    async def generate_async(*args: object, **kwargs: object) -> AsyncGenerator[object, object]:
        scope, inner = _Scope(variable, value), function(*args, **kwargs)
        resume: Callable[[], Awaitable[object]] = inner.__anext__
        while True:
            try:
                with scope.entered():
                    item = await resume()
            except StopAsyncIteration:
                return
            try:
                resume = functools.partial(inner.asend, (yield item))
            except BaseException as error:
                resume = functools.partial(inner.athrow, error)

    wrapper: Function = call
    if inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.isasyncgenfunction(function):
        wrapper = generate_async
    elif inspect.iscoroutinefunction(function):
        wrapper = wait
    return functools.wraps(function)(wrapper)
