"""What Flax's transforms take: filters, prefixes and the switches for its modes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compat_engine.adapters.flax.graphs import graphlib
from compat_engine.adapters.flax.variables import (
    nnx,
)

# Filters

to_predicate: Callable[[object], Callable[[tuple[object, ...], object], object]] = (
    nnx.filterlib.to_predicate
)


def is_flax_filter(predicate: object) -> bool:
    """Whether it is made of Flax's own filters, which look only at paths, classes and tags."""
    if type(predicate).__module__ != nnx.filterlib.__name__:
        return False
    fields = vars(predicate)
    nested = [*fields.get("predicates", ()), *filter(None, [fields.get("predicate")])]
    return all(map(is_flax_filter, nested))


# Prefixes

PrefixMapping: Any = nnx.extract.PrefixMapping


def flax_tree_state(value: Any) -> object:
    """The `State` of prefixes inside what `nnx.prefix` built in graph mode, or None."""
    return value.state if type(value) is getattr(nnx.extract, "TreeState", None) else None


# Flax's own switches

_CONTEXT = graphlib.GRAPH_CONTEXT
_HAS_PARTIAL_CACHE = hasattr(_CONTEXT, "tmp_static_cache")


def take_partial_cache() -> bool:
    """Whether `nnx.cached_partial` makes this call. It expects a transform to take its cache."""
    if _HAS_PARTIAL_CACHE and _CONTEXT.tmp_static_cache is not None:
        _CONTEXT.tmp_static_cache = None
        return True
    return False


_SWITCHES: Sequence[Any] = [
    getattr(graphlib, name)
    for name in ("set_graph_mode", "set_graph_updates")
    if hasattr(graphlib, name)
]


def switches_turned_off() -> list[str]:
    """Those that the program has turned off, as opposed to those that are off by default."""
    return [
        switch.__name__ for switch in _SWITCHES if switch.get_stack() and not switch.current_value()
    ]


@contextlib.contextmanager
def legacy_switches() -> Iterator[None]:
    """Hold Flax's switches at True, whatever its defaults are."""
    with contextlib.ExitStack() as stack:
        for switch in _SWITCHES:
            if not switch.current_value():
                stack.enter_context(switch(True))
        yield
