"""Put other functions in place of Flax's, for every caller but Flax and this library."""

import functools
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import compat
from compat._tools.api_names import MODELESS_FUNCTIONS, TRANSFORMS, Origin, split_path

REPLACED = TRANSFORMS | MODELESS_FUNCTIONS
"""What `compat run` replaces. The graph functions stay Flax's, and copy or share as they did."""

_INTERNAL_PACKAGES = frozenset({"flax", "compat", "graph_mode", "tree_mode"})

Function = Callable[..., Any]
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
    """In every module that a program may import them from. `watch` wraps each call."""
    public = dict(vars(sys.modules["flax.nnx"]))
    made: dict[tuple[str, Origin], Function] = {}
    for path, module in list(sys.modules.items()):
        origin, _ = split_path(f"{path}.name") or (Origin.COMPAT, "")
        if origin is Origin.COMPAT:
            continue
        for name in vars(module).keys() & set(names):
            original = vars(module)[name]
            if origin is Origin.NNX_LEGACY or original is public.get(name):
                entry = stand_in(name, original, functools.partial(_choose, origin, watch))
                setattr(module, name, made.setdefault((name, origin), entry))


def _choose(
    origin: Origin, watch: Choose | None, name: str, function: Function, caller: FrameType
) -> Function:
    if name in REPLACED:
        function = getattr(compat, name)
    if name in TRANSFORMS and origin is Origin.NNX_LEGACY:
        function = functools.partial(function, graph=True, graph_updates=True)
    return watch(name, function, caller) if watch else function
