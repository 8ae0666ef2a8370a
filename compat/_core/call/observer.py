"""The events through which a tool watches the library. This module imports no JAX."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compat._core.call.outcome import Outcome
    from compat._core.function import Function
    from compat._core.modes.choice import Mode
    from compat_engine.changes.changes import Changes
    from compat_engine.objects.layout import Flat
    from compat_engine.prefixes.specs import Prefix


class TraceObserver:
    """Ignores the events inside one trace."""

    def copying(
        self, function: Function, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Function:
        """The function gets copies of these. Returns what to run: it, or a wrapper that watches."""
        return function

    def collected(self, changes: Changes, after: Flat) -> Sequence[object]:
        """The function has run. Returns the `notes` of the outcome."""
        return ()


class Observer:
    """Ignores every event. They are listed in the order in which they happen."""

    def loading(self, name: str) -> None:
        """`compat.NAME` is about to be imported."""

    def calling(self, name: str, function: Function, caller: FrameType) -> Function:
        """`compat.NAME` is called. Returns what to run: the function, or a wrapper that watches."""
        return function

    def created(self) -> object:
        """A function is being wrapped; its options are not read yet. Returns a token."""
        return None

    def called(
        self,
        token: object,
        functions: Sequence[Function],
        flat: Flat,
        mode: Mode,
        prefixes: Sequence[Prefix],
    ) -> None:
        """Before anything runs. The token is None for `cond`, `switch` and the loops."""

    def recaptured(self, flat: Flat, name: str) -> None:
        """A captured module has changed since the last trace, which is dropped."""

    def tracing(self) -> TraceObserver:
        """The function is about to run. Returns what hears of this one run."""
        return TraceObserver()

    def finished(self, flat: Flat, outcome: Outcome) -> None:
        """Before the write-back. Calls that hit a cache have the same layout and outcome."""

    def optimizer_made(self, optimizer: object, model: object) -> None:
        """A `compat.Optimizer` has been initialised."""

    def optimizer_updating(self, optimizer: object, model: object) -> None:
        """A `compat.Optimizer` is about to take a step."""


active: Observer | None = None


def install(observer: Observer | None) -> None:
    global active
    active = observer
