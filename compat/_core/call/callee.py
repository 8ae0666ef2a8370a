"""The user's function, with the traces made of it and what they rest on."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from compat._core.call import observer
from compat._core.call.history import History
from compat._core.captures.traces import Traces
from compat._core.function import Function
from compat_engine.adapters import access
from compat_engine.objects.layout import Flat

T = TypeVar("T")


class Cache(dict[Hashable, Any]):
    """Forgets its oldest item when it is full, and all of them when it is pickled."""

    LIMIT = 512
    _lock = threading.Lock()

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            if len(self) >= self.LIMIT:
                del self[next(iter(self))]
            kept: T = self.setdefault(key, value)
        return kept

    def __reduce__(self) -> tuple[object, ...]:
        return Cache, ()


class Callee:
    def __init__(
        self, function: Function, max_traces: int | None = None, by_value: bool = False
    ) -> None:
        self.function, self.by_value = function, by_value
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.history = History(self.name, max_traces)
        self._kept = Cache()

    def __reduce__(self) -> tuple[object, ...]:
        return Callee, (self.function, self.history.limit, self.by_value)

    def clear(self) -> None:
        self._kept.clear()
        self.history = History(self.name, self.history.limit)

    def keep(
        self, key: Hashable, flat: Flat, build: Callable[..., object], *args: object
    ) -> tuple[Any, Traces]:
        """The program for this key. It is built anew if what its traces rest on has changed."""
        traces: Traces | None = self._kept.get(key)
        staleness = None
        if traces:
            if traces.orders and traces.orders != (orders := flat.attribute_orders()):
                return self.keep((key, orders), flat, build, *args)
            program = traces.program
            if traces.can_go_stale:
                staleness = traces.staleness(self.function)
            if not staleness:
                if traces.overlaps or access.thread.listener:
                    traces.reuse(flat)
                return program, traces
            self.history.check_limit(staleness.reason)  # while the old trace is still there
            self._kept.pop(key, None)
            # Freed now, since JAX reuses its float32 copy of a NumPy array while a trace has it.
            traces.program = program = None
            if observer.active and staleness.captured:
                observer.active.recaptured(flat, staleness.captured)
        traces = Traces(staleness)
        traces.program = program = build(traces, *args)
        self._kept.put(key, traces)
        return program, traces
