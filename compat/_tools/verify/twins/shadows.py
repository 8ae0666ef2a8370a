"""What each of the program's arrays is in the twin runs. This module imports no JAX."""

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeVar

from compat._tools.verify.recording.by_identity import ByIdentity

FAR = 16
"""The far twins start each call this many times as far from the true run as a near one is."""
FAR_NUDGE = 4
"""So that the far twins are further out in a first call too, before anything has drifted."""
_REMEMBERED = 100_000

Key = TypeVar("Key")
Value = TypeVar("Value")


class Source(enum.IntEnum):
    """What an array was computed from. Of several, the highest counts."""

    FRESH = 0
    """Nothing that is known to differ."""
    DRIFT = 1
    """A difference that has passed for rounding."""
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
    scales: Sequence[float] = ()
    """For the drift of each near twin, once that is measured."""

    def start(self, true: Any, strength: int) -> tuple[Any, float]:
        """What the twin with that nudge goes on from: an array, and a scale for its drift."""
        side, is_far = strength < 0, abs(strength) == FAR_NUDGE
        if is_far and self.far:
            return self.far[side], 1
        if not self.near:
            return true, 1
        scales = self.scales or (1, 1)
        if is_far:
            return self.near[0], scales[0] * (-FAR if side else FAR)
        return self.near[side], scales[side]


class Recent(OrderedDict[Key, Value]):
    def put(self, key: Key, value: Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _REMEMBERED:
            self.popitem(last=False)


class Shadows(ByIdentity[Shadow]):
    def __init__(self) -> None:
        super().__init__()
        self.by_contents = Recent[tuple[int, int], Shadow]()
        """By digest and number of elements, for what comes back from the host or from a file."""
        self.obstacles: set[str] = set()
        """Why the twins lost track."""
