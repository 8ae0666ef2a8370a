"""A hook through which `compat audit` watches every call. It is off unless one is installed."""

from collections.abc import Sequence
from typing import Any, Protocol

from tree_mode.layout import Flat
from tree_mode.prefixes import Prefix


class Observer(Protocol):
    def created(self, transformed: Any) -> Any:
        """A function is being wrapped; its options are not read yet. Returns a token."""

    def called(
        self,
        token: Any,
        functions: Sequence[Any],
        flat: Flat,
        mode: Any,
        prefixes: Sequence[Prefix],
    ) -> None:
        """Before anything runs. The token is None for `cond`, `switch` and the loops."""

    def finished(self, flat: Flat, outcome: Any) -> None:
        """Before the write-back. Calls that hit a cache have the same layout and outcome."""


active: Observer | None = None


def install(observer: Observer | None) -> None:
    global active
    active = observer
