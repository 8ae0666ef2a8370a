"""Put other functions in place of Flax's, for every caller but Flax and this library."""

import functools
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import compat
from compat._core import own_code
from compat._core.function import Function
from compat._tools.api_names import MODELESS_FUNCTIONS, TRANSFORMS, Origin, split_path
from compat._tools.flax_options import FUNCTION_PARAMETERS, TRANSLATED, translate

REPLACED = TRANSFORMS | MODELESS_FUNCTIONS
"""What `compat run` replaces. The graph functions stay Flax's, and copy or share as they did."""

_INTERNAL_PACKAGES = frozenset({"flax", *own_code.PACKAGES})

Choose = Callable[[str, Function, FrameType], Function]
"""From a function's name, the function that would run and the caller, to the one to run."""


def is_internal(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _INTERNAL_PACKAGES


def stand_in(name: str, original: Function, choose: Choose) -> Function:
    @functools.wraps(original)
    def entry(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        caller = sys._getframe(1)
        function = original if is_internal(caller) else choose(name, original, caller)
        del caller
        return function(*args, **kwargs)

    return entry


def replace_in_flax(names: Collection[str] = REPLACED, watch: Choose | None = None) -> None:
    """With `compat`'s functions. `watch` wraps each call."""
    stand_in_for_flax(names, lambda origin: functools.partial(_choose, origin, watch))


def stand_in_for_flax(names: Collection[str], chooser: Callable[[Origin], Choose]) -> None:
    """In every module that a program may import these functions from."""
    public = dict(vars(sys.modules["flax.nnx"]))
    made: dict[tuple[str, Origin], Function] = {}
    for path, module in list(sys.modules.items()):
        origin, _ = split_path(f"{path}.name") or (Origin.COMPAT, "")
        if origin is Origin.COMPAT:
            continue
        for name in vars(module).keys() & set(names):
            original = vars(module)[name]
            if origin is Origin.NNX_LEGACY or original is public.get(name):
                entry = stand_in(name, original, chooser(origin))
                setattr(module, name, made.setdefault((name, origin), entry))


def _choose(
    origin: Origin, watch: Choose | None, name: str, function: Function, caller: FrameType
) -> Function:
    if name in REPLACED:
        function = getattr(compat, name)
    if name in TRANSFORMS and origin is Origin.NNX_LEGACY:
        function = functools.partial(function, graph=True, graph_updates=True)
    if name in FUNCTION_PARAMETERS:
        function = functools.partial(_by_value, name, function)
    function = watch(name, function, caller) if watch else function
    return functools.partial(_translated, name, function) if name in TRANSLATED else function


def _translated(name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return function(*args, **translate(name, args, kwargs))


def _by_value(name: str, transform: Function, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    given, has_function = list(args), False
    for position, keywords in FUNCTION_PARAMETERS[name].items():
        if position < len(given):
            given[position], has_function = _wrapped(given[position]), True
        for keyword in kwargs.keys() & keywords:
            kwargs[keyword], has_function = _wrapped(kwargs[keyword]), True
    result = transform(*given, **kwargs)
    return result if has_function else functools.partial(_by_value, name, result)


def _wrapped(value: Any) -> object:
    if callable(value):
        return compat.with_jax_containers(value)
    return list(map(_wrapped, value)) if isinstance(value, list | tuple) else value
