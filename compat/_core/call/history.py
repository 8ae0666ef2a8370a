"""Why a function is traced again: for the log, for a warning, and for `max_traces`."""

import itertools
import logging
import sys
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from compat._core.captures.origins import is_users_code
from compat._core.captures.traces import Staleness
from compat._core.modes.choice import Mode
from compat_engine.adapters import jax_adapter
from compat_engine.errors import CaptureWarning, RetraceWarning, TraceLimitError
from compat_engine.objects.differences import Difference, differences
from compat_engine.objects.layout import Layout

logger = logging.getLogger("compat")

_REMEMBERED = 8
_SHOWN = 5
_TRACES_BEFORE_WARNING = 5
"""More than an attribute such as `deterministic` can cause by going back and forth."""


class Trace(NamedTuple):
    layout: Layout
    types: Sequence[object]
    mode: Mode


class History:
    """The traces of one function."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        self._name, self.limit = name, limit
        self._recent: deque[Trace] = deque(maxlen=_REMEMBERED)
        self._count = 0
        self._causes: Counter[str] = Counter()
        self._warned: set[type[Warning]] = set()

    def before(self, trace: Trace, staleness: Staleness | None, is_new_layout: bool) -> None:
        """`staleness` is why an earlier trace for this layout was dropped."""
        changes = [] if staleness else self._changes(trace)
        shown = ", ".join(map(str, changes[:_SHOWN])) + (", and more" if changes[_SHOWN:] else "")
        reason = staleness.reason if staleness else shown or self._other_reason()
        self.check_limit(reason)
        if jax_adapter.explains_cache_misses():
            logger.warning("%s: %s", self._name, reason)
        if staleness and staleness.captured:
            self._warn_once(
                CaptureWarning,
                f"`{self._name}` is traced again, because what it captures has changed: "
                f"`{staleness.captured}`. That is slow and happens on every change. Pass it as an "
                "argument instead.",
            )
        for change in changes:
            if change.is_attribute and is_new_layout:
                self._blame(change)

    def check_limit(self, reason: str) -> None:
        if self.limit is not None and self._count >= self.limit:
            raise TraceLimitError(
                f"`{self._name}` would need trace {self._count + 1}, but has "
                f"`max_traces={self.limit}`. The reason: {reason}. Keep that the same between "
                "calls, make it an array or a Variable, or raise the limit."
            )

    def add(self, trace: Trace) -> None:
        """It has succeeded."""
        self._recent.appendleft(trace)
        self._count += 1

    def _blame(self, change: Difference) -> None:
        self._causes[change.name] += 1
        if self._causes[change.name] >= _TRACES_BEFORE_WARNING:
            self._warn_once(
                RetraceWarning,
                f"`{self._name}` keeps being traced again, this time because of {change}. Such an "
                "attribute is static, so each new value costs a compilation. Keep a number that "
                "changes in an `nnx.Variable`, or pass it as an argument. Make any other object "
                "once, and reuse it.",
            )

    def _changes(self, trace: Trace) -> list[Difference]:
        """Against the recent trace that is most like this one."""
        candidates = sorted(self._recent, key=lambda old: old.layout != trace.layout)
        types = list(map(jax_adapter.show_type, trace.types)) if candidates else []
        best: list[Difference] | None = None
        for old in candidates:
            found = differences(
                old.layout, trace.layout, list(map(jax_adapter.show_type, old.types)), types
            )
            changes = list(itertools.islice(found, len(best) if best else 1_000))
            if old.mode != trace.mode:
                changes.insert(0, Difference("mode", f" {old.mode} -> {trace.mode}"))
            if best is None or len(changes) < len(best):
                best = changes
            if len(best) <= 1:
                break
        return best or []

    def _other_reason(self) -> str:
        if not self._recent:
            return "first trace"
        return "JAX's context has changed (a mesh, a sharding or a flag), or a cache was cleared"

    def _warn_once(self, category: type[Warning], message: str) -> None:
        if category not in self._warned:
            self._warned.add(category)
            warnings.warn(message, category, stacklevel=levels_to_user())


def levels_to_user() -> int:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and not is_users_code(frame.f_globals):
        frame, level = frame.f_back, level + 1
    return level
