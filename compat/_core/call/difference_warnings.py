"""Warnings, once for each function, about what differs from Flax and would go unnoticed."""

import inspect
import threading
import warnings
import weakref

from compat._core.call.callee import Callee
from compat._core.call.history import levels_to_user
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._core.modes.switches import set_graph_mode, set_graph_updates
from compat_engine.adapters import flax as flax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.errors import ContainerWarning, ModeWarning
from compat_engine.objects.layout import PLAIN

_told: "weakref.WeakKeyDictionary[object, set[type]]" = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    container_writes = 0


_thread = _Thread()


def _told_about(function: Function) -> set[type]:
    """By the function's code, since a lambda or its wrapper is often made anew for each call."""
    return _told.setdefault(getattr(inspect.unwrap(function), "__code__", type(function)), set())


def container_writes() -> int:
    """How many this thread has seen. A transform is silent about those of the ones inside it."""
    return _thread.container_writes


def tell_of_container_writes(callee: Callee, changes: Changes, seen_before: int) -> None:
    layout = changes.before
    written = [
        i for i in changes.destinations.targets.containers if layout.entries[i].context & PLAIN
    ]
    if not written or _thread.container_writes != seen_before:
        return
    _thread.container_writes += 1
    if ContainerWarning not in (told := _told_about(callee.function)):
        name, kind = layout.name(written[-1]), layout.entries[written[-1]].cls.__name__
        message = (
            f"`{callee.name}` writes to `{name}`, a plain {kind}. As in eager Python the caller's "
            f"{kind} changes too, while JAX and Flax would have passed a copy. To leave it alone, "
            f"write to a new {kind}, or wrap the function in `compat.with_jax_containers`."
        )
        warnings.warn(message, ContainerWarning, stacklevel=levels_to_user())
        told.add(ContainerWarning)


def tell_of_flax_switches(function: Function, flags: Flags) -> None:
    if not (off := flax_adapter.switches_turned_off()) or flags.graph is False:
        return
    keywords = {set_graph_mode: flags.graph, set_graph_updates: flags.graph_updates}
    unset = (s.__name__ for s, keyword in keywords.items() if keyword is None and not s.is_set())
    name = next((name for name in unset if name in off), None)
    if name and set_graph_mode.current_value() and ModeWarning not in _told_about(function):
        message = (
            f"`nnx.{name}(False)` sets Flax's mode, but not that of `compat`. Call "
            f"`compat.{name}(False)` too, or `compat.{name}(True)` to keep our default."
        )
        # Blamed on this line, so that Python shows it once for the whole program.
        warnings.warn(message, ModeWarning, stacklevel=1)
        _told_about(function).add(ModeWarning)
