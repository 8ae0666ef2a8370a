"""The user's function, with the traces made of it and the captured state that they rest on."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from compat._core import tracebacks
from compat._core.captures import Captures, stored_captures
from compat._core.overlap import Overlap, find_overlap
from tree_mode import kinds, statics
from tree_mode.errors import CaptureWarning
from tree_mode.layout import ATTRIBUTE, Flat, Layout
from tree_mode.plan import Planner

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

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


class _Version:
    """Captured objects as they were at some time."""

    def __init__(self, flat: Flat) -> None:
        self.layout: Layout = flat.layout
        self.leaves = flat.leaves
        hash(self.layout)  # fixes its static values as they are now
        self.contents = _numpy_contents(flat)

    def holds_for(self, flat: Flat) -> bool:
        if flat.layout != self.layout or not kinds.identical(flat.leaves, self.leaves):
            return False
        return not self.contents or _numpy_contents(flat) == self.contents


def _numpy_contents(flat: Flat) -> list[Hashable]:
    return [statics.fingerprint(leaf) for leaf in flat.leaves if type(leaf) is np.ndarray]


class Callee:
    def __init__(self, function: Callable[..., Any], weak: bool = False) -> None:
        """A weak callee can be cached under its function without keeping that alive.

        Its traces outlive any wrapper that the user could renew, so they also follow the numbers
        and arrays that the function names.
        """
        self._weak = weak
        self._function: Any = weakref.ref(function) if weak else function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.programs = Cache()
        self._captures: Captures | None = None
        self._planner: Planner | None = None
        self._version: _Version | None = None
        self._constants: list[Any] = []
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Callee, (self.function,)

    @property
    def function(self) -> Any:
        return self._function() if self._weak else self._function

    def captured(self) -> Flat | None:
        """The modules and Variables that the function names, as they are now."""
        captures = self._captures
        if captures is None or not captures.are_current():
            captures = Captures(self.function)
            self._captures = None if self._weak else captures
            if self._weak:
                self._drop_programs_unless(captures.constants)
        if not captures.values:
            return None
        names, planner = list(captures.values), self._planner
        if planner is None or planner.names != names:
            planner = self._planner = Planner(names, [ATTRIBUTE] * len(names), walks_first=1)
        return planner.flatten(list(captures.values.values()))

    def _drop_programs_unless(self, constants: list[Any]) -> None:
        old, self._constants = self._constants, constants
        if len(old) != len(constants) or not all(map(statics.same, old, constants)):
            self.programs = Cache()

    def program(self, key: Hashable, flat: Flat) -> Any:
        """What `keep` was given, if it still holds for the functions that the arguments hold."""
        program, stored, basis = self.programs.get(key) or (None, (), ())
        if stored and not all(map(_is_same_basis, _basis(stored, flat), basis)):
            return None
        return program

    def keep(self, key: Hashable, program: T, flat: Flat) -> T:
        _, stored, _ = self.programs.pop(key, None) or (None, (), ())
        stored = stored or [Callee(function) for function, _ in stored_captures(flat.layout)]
        return self.programs.put(key, (program, stored, _basis(stored, flat)))[0]

    def drop_stale_programs(self, captured: Flat | None) -> None:
        version = self._version
        if version.holds_for(captured) if version and captured else not (version or captured):
            return
        stale, self.programs = self.programs, Cache()
        self._version = _Version(captured) if captured else None
        if stale and captured and not self._warned:
            self._warned = True
            names = ", ".join(f"`{name}`" for name in captured.layout.names)
            warnings.warn(
                f"`{self.name}` is traced again, because what it captures has changed: {names}. "
                "That is slow and happens on every change. Pass it as an argument instead.",
                CaptureWarning,
                stacklevel=_levels_to_user(),
            )


def _basis(stored: list[Callee], flat: Flat) -> list[tuple[Cache, Overlap]]:
    """For each stored function, a token for its captures, and which of them are passed too."""
    found = []
    for callee in stored:
        callee.drop_stale_programs(captured := callee.captured())
        callee.programs[None] = True  # as if it had a trace of its own, so that a change warns
        found.append((callee.programs, find_overlap(flat, captured)))
    return found


def _is_same_basis(first: tuple[Cache, Overlap], second: tuple[Cache, Overlap]) -> bool:
    return first[0] is second[0] and first[1] == second[1]


def _levels_to_user() -> int:
    frame, level = inspect.currentframe(), 0
    while frame and tracebacks.is_ours(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level


_by_functions: dict[Hashable, tuple[Any, list[Any]]] = {}


def cached_under(functions: tuple[Any, ...], key: Hashable, make: Callable[[bool], T]) -> T:
    """One value for as long as all the functions live. `make` is told whether it is cached."""
    full_key = (key, *map(id, functions))
    if full_key not in _by_functions:
        forget = _by_functions.pop
        try:
            guards = [weakref.ref(f, lambda _: forget(full_key, None)) for f in functions]
        except TypeError:
            return make(False)
        _by_functions.setdefault(full_key, (make(True), guards))
    found: T = _by_functions[full_key][0]
    return found
