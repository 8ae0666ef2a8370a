"""One leaf of one function over time: before a call, after it, before the next."""

import dataclasses
from typing import NamedTuple

from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.recording.fingerprint import Sketch, length

FADING = 0.9
"""What is left of a recent difference at the next look."""


class Step(NamedTuple):
    """From one value of a leaf to the next."""

    start: Sketch
    recorded: Sketch
    gap: Sketch
    """What this run's step has beyond the recorded one."""
    size: float
    error: float

    @classmethod
    def between(cls, first: Pair, second: Pair) -> "Step":
        recorded, gap = second.old.sketch - first.old.sketch, second.gap - first.gap
        return cls(first.old.sketch, recorded, gap, length(recorded), length(gap))


@dataclasses.dataclass(slots=True)
class Series:
    first: Pair
    last: Pair
    size: float
    """The largest so far: a loss near zero is no more exact than it was."""
    error: float
    """The largest of the recent ones, as are the next two."""
    step_error: float = 0.0
    """Relative to the step."""
    sensitivity: float = 1.0
    """Its relative error, as a multiple of the drift of the whole."""

    @classmethod
    def starting_at(cls, pair: Pair) -> "Series":
        return cls(pair, pair, pair.size, pair.error)

    def advance(self, pair: Pair, drift: float) -> None:
        if pair.key == self.last.key:
            return
        step = Step.between(self.last, pair)
        self.step_error = max(FADING * self.step_error, step.size and step.error / step.size)
        self.error = max(FADING * self.error, pair.error)
        self.sensitivity = max(FADING * self.sensitivity, drift and pair.relative_error / drift)
        self.last, self.size = pair, max(self.size, pair.size)
