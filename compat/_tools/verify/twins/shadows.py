"""What each of the program's arrays is in the twin runs. This module imports no JAX."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from compat._tools.verify.recording.by_identity import ByIdentity

FAR = 16
"""The far twins start each call this many times as far from the true run as a near one is."""


class Source(enum.IntEnum):
    """What an array was computed from. Of several, the last counts."""

    HOST = 0
    CALL = 1
    """The result of a watched call."""
    LOST = 2
    """A program that the twins cannot run."""
    FAULT = 3


@dataclasses.dataclass(slots=True)
class Shadow:
    source: Source
    near: Sequence[Any] = ()
    """Two twins that drift from call to call. Empty while they are as the true array is."""
    far: Sequence[Any] = ()
    """Two more, once a program has computed them from the start of a call."""
    spread: float = 0.0
    """How much further to nudge an array that has come back from the host, without its twins."""


class Shadows(ByIdentity[Shadow]):
    def __init__(self) -> None:
        super().__init__()
        self.host_spreads: dict[tuple[int, ...], float] = {}
        """By shape, for the NumPy arguments of the current call. JAX copies those."""
        self.obstacles: set[str] = set()
        """Why the twins lost track."""
