"""The few functions of control flow whose trace is left to JAX's cache, where Flax leaves all.

Such a function is given only plain data, and names nothing but JAX and captured numbers or strings.
"""

import contextlib
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

from compat._core.call.callee import Cache
from compat._core.captures import links
from compat._core.captures.names import names_in
from compat._core.function import Function
from compat_engine.objects import statics
from compat_engine.objects.layout import Layout

T = TypeVar("T")
_traced = Cache()


def _is_fixed(value: object) -> bool:
    is_jax = type(value) is types.ModuleType and value.__name__.partition(".")[0] == "jax"
    return is_jax or type(value) in (bool, int, float, str, type(None))


def _outside(functions: Sequence[Function]) -> Hashable:
    """All that the functions can read from outside. None if that may change unseen."""
    values: list[object] = []
    for function in functions:
        if type(function) is not types.FunctionType or names_in(function.__code__).imports:
            return None
        code = function.__code__
        values += (links.GLOBAL.one(function, chain.name) for chain in names_in(code).globals)
        values += (links.CELL.one(function, name) for name in code.co_freevars)
        values += links.defaults(function).values()
    codes = [function.__code__ for function in functions]
    return (*codes, statics.fingerprint(values)) if all(map(_is_fixed, values)) else None


@contextlib.contextmanager
def kept(
    functions: Sequence[Function], layout: Layout, how: Hashable, traced: list[T]
) -> Iterator[list[T]]:
    """The `traced` of an earlier call in place of these, if all is as that call left it."""
    is_plain = all(entry.cls in (object, tuple, list, dict) for entry in layout.entries)
    if not (is_plain and (outside := _outside(functions))):
        yield traced
        return
    key = *functions, layout, how
    was, known = _traced.pop(key, (None, traced))
    yield (traced := known if was == outside else traced)
    _traced.put(key, (_outside(functions), traced))
