"""Turn the program's outermost calls, and its modules, into events."""

import functools
import os
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from compat._core.function import Function
from compat._tools.errors import ToolError
from compat._tools.running import frames, program
from compat._tools.verify.recording import environment
from compat._tools.verify.recording.events import (
    Event,
    Kind,
    Listener,
    Process,
    Reading,
    Subject,
)
from compat._tools.verify.recording.leaves import CallReader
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
        self._namesakes: dict[tuple[str, str], dict[object, int]] = defaultdict(dict)
        self._reader = functools.lru_cache(256)(lambda _, names: CallReader(names))
        self._process_id = os.getpid()
        self._lock, self._thread = threading.RLock(), _Thread()
        self._has_started = self._is_over = False
        self.is_stopped = False
        self.error: ToolError | None = None
        """The tool's own, which stops the program too."""

    def is_outermost(self) -> bool:
        is_nested = self._thread.is_inside or jax_adapter.is_tracing()
        return not is_nested and os.getpid() == self._process_id

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def subject(self, name: str, function: Any) -> Subject:
        """Functions of one name are numbered as they come, since a migration moves their lines."""
        origin = ".".join(
            str(getattr(function, part, "")) for part in ("__module__", "__qualname__")
        )
        namesakes = self._namesakes[name, origin]
        number = namesakes.setdefault(getattr(function, "__code__", None), len(namesakes) + 1)
        return Subject(Kind.CALL, name, f"{origin}#{number}")

    def call(
        self, name: str, function: object, transform: str, arguments: dict[str, Any], run: Function
    ) -> Any:
        """Gives what `run` gives. A call that raises is no event."""
        __tracebackhide__ = True
        if self._is_over and self.is_stopped:  # The program has caught the first request.
            stop_program()
        if self._is_over or not self.is_outermost():
            return run()
        with self._inside():
            with self._own_work():
                self._start()
                self._tell_modules(self._modules.take_dead())
                if not self._listener.wants_call():
                    self.is_stopped = True
                    self.finish()
                else:
                    subject, values = self.subject(name, function), list(arguments.values())
                    reader = self._reader(subject, tuple(arguments))
                    inputs = reader.inputs(values)
                    self._listener.expect(subject, inputs)
            if self.is_stopped:
                stop_program()
            result = run()
            with self._own_work():
                self._counts[subject] += 1
                event = Event(
                    subject,
                    self._counts[subject],
                    self._place(),
                    transform,
                    inputs,
                    reader.outputs(values, result),
                    environment.current(),
                )
                if not self._is_over:  # as another thread may have decided
                    self._listener.see(event)
                if "grad" not in transform:
                    self._track(result, Kind.COPY)
        return result

    def making(self, kind: Kind, make: Callable[[], Any]) -> Any:
        """Gives what `make` gives: a module, or a container of them."""
        __tracebackhide__ = True
        if self._is_over or not self.is_outermost():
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
            if any(reading.fingerprints):
                self._start()
                event = Event(subject, number, place, "", Reading(), reading, environment.current())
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
                stop_program()

    def _place(self) -> str:
        frame = frames.outside_flax(sys._getframe())
        if spot := frames.nearest_spot(frame):
            return f"{_shown(spot.path, self._root)}:{spot.line}"
        if frame:  # an installed program
            return f"{_shown(frame.f_code.co_filename, self._root)}:{frame.f_lineno}"
        return "?:0"


@functools.cache
def _shown(file: str, root: Path) -> str:
    return str(path.relative_to(root) if (path := Path(file)).is_relative_to(root) else path)


def stop_program() -> None:
    """Its `finally` blocks run. To pytest, a `SystemExit` would be one failed test."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        if module == program.__name__:
            break
        if module == "_pytest.runner":
            sys.modules["pytest"].exit("stopped by compat", returncode=0)
    raise SystemExit(0)
