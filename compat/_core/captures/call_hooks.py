"""Hearing of each call of the user's or of NNX's Python code in this thread.

Debuggers, profilers and coverage use the same hooks of the interpreter, and must keep working.
"""

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from compat._core.captures.origins import ORIGINS, Origin

Handler = Callable[[FrameType, Origin], None]
_LIBRARY, _DEBUGGER = Origin.LIBRARY, Origin.DEBUGGER


class _Thread(threading.local):
    handler: Handler | None = None
    has_heard = False


_thread = _Thread()


def _knock() -> None:
    """Does nothing, so that a hook can show that it still hears."""


def is_hearing() -> bool:
    """False at a debugger's prompt, or after another tool has taken the hook."""
    _thread.has_heard = False
    _knock()
    return _thread.has_heard


ORIGINS[__name__] = Origin.DEBUGGER  # so that `_knock` is not passed over as library code


def _hear(frame: FrameType, origin: Origin) -> None:
    if origin is not _DEBUGGER:
        if handler := _thread.handler:
            handler(frame, origin)
    elif frame.f_code is _knock.__code__:
        _thread.has_heard = True
    elif sys.gettrace() is _on_trace and frame.f_code.co_name == "set_trace":
        sys.settrace(None)  # `breakpoint()` is about to take that hook
        if sys.getprofile() is None:
            sys.setprofile(_on_profile)


class _Monitor:
    """`sys.monitoring`, from Python 3.12. It has room for several tools, but is for all threads."""

    IDLE_CALLS = 5_000
    """Switching makes the interpreter prepare every function anew, which would dominate a loop of
    eager `grad` calls. So it stays on until this many calls have been heard in vain."""

    def __init__(self, monitoring: Any, tool: int) -> None:
        self._monitoring, self._tool = monitoring, tool
        self._lock = threading.RLock()
        self._listeners = self._idle_calls = 0
        self._is_on = False
        monitoring.use_tool_id(tool, "nnx-compat")
        monitoring.register_callback(tool, monitoring.events.PY_START, self._on_start)
        atexit.register(self._switch, False)  # it could not run while modules are torn down

    def _on_start(self, code: CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        origin = ORIGINS[frame.f_globals.get("__name__")]
        if origin is _LIBRARY:
            return self._monitoring.DISABLE
        if self._listeners:
            _hear(frame, origin)
        elif (idle_calls := self._idle_calls + 1) < self.IDLE_CALLS:
            self._idle_calls = idle_calls
        else:
            with self._lock:
                self._switch(self._listeners > 0)
        return None

    def _switch(self, on: bool) -> None:
        self._idle_calls = 0
        if on != self._is_on:
            self._is_on = on
            self._monitoring.set_events(self._tool, self._monitoring.events.PY_START if on else 0)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with self._lock:
            self._listeners += 1
            self._switch(True)
        try:
            yield
        finally:
            with self._lock:
                self._listeners -= 1


def _claim_monitor() -> _Monitor | None:
    monitoring = getattr(sys, "monitoring", None)
    unassigned = (4, 3)  # the others are meant for debuggers, coverage, profilers and optimisers
    for tool in unassigned if monitoring else ():
        with contextlib.suppress(ValueError):
            return _Monitor(monitoring, tool)
    return None


_monitor = _claim_monitor()


def _on_trace(frame: FrameType, event: str, argument: object) -> None:
    origin = ORIGINS[frame.f_globals.get("__name__")]
    if origin is not _LIBRARY:
        _hear(frame, origin)
        if origin is Origin.USER and sys.version_info < (3, 11):
            # Python writes these back, which would undo what another thread has just rebound.
            frame.f_locals  # noqa: B018


def _on_profile(frame: FrameType, event: str, argument: object) -> None:
    if event == "call":
        _on_trace(frame, event, argument)


@contextlib.contextmanager
def _older_hook() -> Iterator[None]:
    """The trace hook is the cheaper one. A debugger or coverage has it; cProfile has the other."""
    previous = sys.gettrace()

    def chained(frame: FrameType, event: Any, argument: object) -> Any:
        _on_trace(frame, event, argument)
        local = previous(frame, event, argument) if previous else None
        if sys.gettrace() is previous:  # coverage installs itself again whenever it is called
            sys.settrace(chained)
        return local

    if previous is None:
        sys.settrace(_on_trace)
    elif sys.getprofile() is None:
        sys.setprofile(_on_profile)
    else:
        sys.settrace(chained)
    try:
        yield
    finally:
        if sys.gettrace() in (_on_trace, chained):
            sys.settrace(previous)
        if sys.getprofile() is _on_profile:
            sys.setprofile(None)


@contextlib.contextmanager
def listening(handler: Handler) -> Iterator[None]:
    """Within the block of an outer handler, this one takes its place."""
    outer, _thread.handler = _thread.handler, handler
    try:
        with (
            contextlib.nullcontext() if outer else (_monitor.hooked if _monitor else _older_hook)()
        ):
            yield
    finally:
        _thread.handler = outer
