"""Turn the program's outermost calls, and its modules, into events."""

import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from compat._tools.errors import ToolError
from compat._tools.running import frames, program
from compat._tools.verify.recording import environment
from compat._tools.verify.recording.events import (
    Event,
    Kind,
    Listener,
    Process,
    Reading,
    Role,
    Subject,
)
from compat._tools.verify.recording.leaves import Leaves
from compat._tools.verify.recording.modules import Modules, Tracked
from compat_engine.adapters import flax as flax_adapter, jax_adapter


class _Thread(threading.local):
    is_inside = False
    """Of a transformed call."""
    is_building = False


class Witness:
    def __init__(self, listener: Listener, root: Path) -> None:
        self._listener, self._root = listener, root
        self._modules, self._counts = Modules(), Counter[Subject]()
        self._process_id = os.getpid()
        self._lock, self._thread = threading.RLock(), _Thread()
        self._has_started = self._is_over = False
        self.is_stopped = False
        self.error: ToolError | None = None
        """The tool's own, which stops the program too."""

    def _is_outermost(self) -> bool:
        is_nested = self._thread.is_inside or jax_adapter.is_tracing()
        return not is_nested and os.getpid() == self._process_id

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def call(
        self, name: str, transform: str, arguments: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Gives what `run` gives. A call that raises is no event."""
        __tracebackhide__ = True
        if self._is_over and self.is_stopped:  # The program has caught the first request.
            _stop_program()
        if self._is_over or not self._is_outermost():
            return run()
        with self._inside():
            with self._own_work():
                self._start()
                self._tell_modules(self._modules.take_dead())
                if not self._listener.wants_call():
                    self.is_stopped = True
                    self.finish()
                else:
                    inputs = _leaves(arguments).read()
            if self.is_stopped:
                _stop_program()
            result = run()
            with self._own_work():
                # Whether a write to a plain container reaches the caller shows in the next call.
                outputs = _leaves(arguments).without(Role.DATA).add("result", result)
                subject, place = Subject(Kind.CALL, name), self._place()
                self._counts[subject] += 1
                event = Event(
                    subject,
                    self._counts[subject],
                    place,
                    transform,
                    inputs,
                    outputs.read(),
                    environment.current(),
                )
                if not self._is_over:  # as another thread may have decided
                    self._listener.see(event)
                if not event.is_grad:
                    self._track(result, Kind.COPY)
        return result

    def making(self, kind: Kind, make: Callable[[], Any]) -> Any:
        """Gives what `make` gives: a module, or a container of them."""
        __tracebackhide__ = True
        if self._is_over or not self._is_outermost():
            return make()
        with self._own_work():  # first, so that the memory is free again
            self._tell_modules(self._modules.take_dead())
        if kind is Kind.MODULE and self._thread.is_building:
            return make()
        was_building = self._thread.is_building
        self._thread.is_building = True  # A constructor may call transforms, which are events.
        try:
            made = make()
        finally:
            self._thread.is_building = was_building
        with self._own_work():
            self._track(made, kind)
        return made

    def finish(self, *, reads_modules: bool = True) -> None:
        with self._lock:
            if not self._is_over:
                self._is_over = True
                if reads_modules:
                    self._tell_modules(self._modules.take_all())

    def _track(self, value: object, kind: Kind) -> None:
        if self._thread.is_building:
            return
        for node in value if isinstance(value, tuple | list) else [value]:
            if isinstance(node, flax_adapter.Node):
                self._modules.add(node, kind, self._place())

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._listener.start(Process(jax.process_index(), jax.process_count()))

    def _tell_modules(self, modules: Iterator[tuple[Tracked, Reading]]) -> None:
        for (subject, number, place, _), reading in modules:
            if any(reading.values()):
                self._start()
                event = Event(subject, number, place, "", {}, reading, environment.current())
                self._listener.see(event)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """The program could catch an error of ours, and go on unwatched."""
        with self._lock:
            try:
                yield
            except Exception as error:
                if not isinstance(error, ToolError):
                    traceback.print_exc()
                    error = ToolError(f"the program could not be watched: {error}")
                self.error, self.is_stopped, self._is_over = error, True, True
                _stop_program()

    def _place(self) -> str:
        frame = frames.outside_flax(sys._getframe())
        if spot := frames.nearest_spot(frame):
            path, line = Path(spot.path), spot.line
        elif frame:  # an installed program
            path, line = Path(frame.f_code.co_filename), frame.f_lineno
        else:
            return "?:0"
        return f"{path.relative_to(self._root) if path.is_relative_to(self._root) else path}:{line}"


def _leaves(arguments: dict[str, Any]) -> Leaves:
    leaves = Leaves()
    for name, value in arguments.items():
        leaves.add(name, value)
    return leaves


def _stop_program() -> None:
    """Its `finally` blocks run. To pytest, a `SystemExit` would be one failed test."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        if module == program.__name__:
            break
        if module == "_pytest.runner":
            sys.modules["pytest"].exit("stopped by compat", returncode=0)
    raise SystemExit(0)
