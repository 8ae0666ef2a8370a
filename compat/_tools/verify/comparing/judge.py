"""Tell rounding from a fault. There is one rule: a fault goes well beyond the twins."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

import jax.numpy as jnp

from compat._tools.verify.comparing import noise as noises
from compat._tools.verify.comparing.noise import Noise
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.options import Tolerance
from compat._tools.verify.recording.events import Kind, Subject
from compat._tools.verify.twins.shadows import Recent, Shadow, Shadows, Source

THRESHOLD = 5
"""Fixed on the first half of `benchmarks/faults.py`."""
_LARGEST_SPREAD = 0.2
"""So that no nudge changes a sign."""
_FAULT = Shadow(Source.FAULT)


@dataclasses.dataclass(slots=True)
class Ruling:
    """On one side of an event. A pair whose bits are equal is only among `pairs`."""

    subject: Subject
    pairs: list[Pair]
    is_input: bool
    has_drifted: bool
    """Whether any difference has passed for rounding before."""
    allowed: dict[Pair, float] = dataclasses.field(default_factory=dict)
    """Those that pass for rounding, and how far they could have been off."""
    faults: list[Pair] = dataclasses.field(default_factory=list)
    dependent: list[Pair] = dataclasses.field(default_factory=list)
    """Computed from an earlier fault."""
    unknown: list[Pair] = dataclasses.field(default_factory=list)
    """The twins have lost track of these."""
    has_inherited: bool = False
    """Whether earlier calls have made a leaf drift."""


class Judge:
    def __init__(self, tolerance: Tolerance | None, shadows: Shadows) -> None:
        self._tolerance, self._shadows = tolerance, shadows
        self._histories: dict[Subject, dict[str, Noise]] = defaultdict(dict)
        """Each leaf's largest noise so far."""
        self._accepted = Recent[object, float]()
        """What one call returns, another is given, and need not be judged again."""
        self.largest_ratio = 0.0
        self.from_host: set[str] = set()

    def blame(self, pairs: Iterable[Pair]) -> None:
        """Whatever is computed from these differs for a reason that is known."""
        for pair in pairs:
            if not pair.is_identical:
                self._shadows.by_contents.put(pair.contents, _FAULT)
                if shadow := self._shadows.get(pair.array):
                    shadow.source = Source.FAULT

    def rule(self, subject: Subject, pairs: list[Pair], *, is_input: bool) -> Ruling:
        ruling = Ruling(subject, pairs, is_input, bool(self._accepted))
        for pair in pairs:
            shadow = self._shadows.get(pair.array)
            if shadow and not is_input and subject.kind is Kind.CALL:
                shadow.source = max(shadow.source, Source.CALL)
            if pair.is_identical:
                if shadow and shadow.near and ruling.has_drifted and not is_input:
                    self._noise(subject, pair, shadow)  # An accuracy is often equal by luck.
                if shadow:  # The twins need not be ahead of a run that has not drifted.
                    shadow.source, shadow.near = min(shadow.source, Source.CALL), ()
            elif allowed := self._accepted.get(pair.key):
                ruling.allowed[pair] = allowed
                ruling.has_inherited |= _has_drifted(pair)
            else:
                known = shadow or self._shadows.by_contents.get(pair.contents)
                source = known.source if known else Source.HOST
                if source is Source.FAULT:
                    ruling.dependent.append(pair)
                else:
                    self._judge(ruling, pair, shadow, source)
            if shadow and (is_input or pair.is_identical):
                shadow.far = ()
        return ruling

    def _judge(self, ruling: Ruling, pair: Pair, shadow: Shadow | None, source: Source) -> None:
        is_new = ruling.is_input and source is Source.HOST
        if is_new and shadow and pair.gap <= noises.of_storage(pair) * pair.size:
            shadow.near = ()  # As for equal bits: these are first weights, as good as exact.
        noise = self._noise(ruling.subject, pair, shadow)
        ratio = noises.ratio(pair, noise)
        allowed = THRESHOLD * noise.distance if ratio <= THRESHOLD else 0.0
        if self._tolerance:  # Only what has grown out of it may pass it.
            allowed = max(allowed * ruling.has_drifted, _tolerated(pair, self._tolerance))
        if pair.gap <= allowed:
            ruling.allowed[pair] = allowed
            self._accepted.put(pair.key, allowed)
            ruling.has_inherited |= source is not Source.HOST and _has_drifted(pair)
            if is_new:
                self._follow_host(ruling.subject, pair, shadow)
            elif pair.leaf.elements > 1:  # Any 0.5 would pass for an accuracy of 0.5.
                spread = _spread(pair, max(noise.distance, pair.gap))
                self._shadows.by_contents.put(pair.contents, Shadow(Source.CALL, spread=spread))
        elif source is Source.LOST and pair.leaf.is_alike and not self._tolerance:
            return ruling.unknown.append(pair)
        else:
            ruling.faults.append(pair)
        self.largest_ratio = max(self.largest_ratio, ratio)

    def _noise(self, subject: Subject, pair: Pair, shadow: Shadow | None) -> Noise:
        noise = noises.measure(pair, shadow)
        if subject.kind is Kind.CALL:
            history, path = self._histories[subject], pair.leaf.path
            noise = history[path] = noise.at_least(history.get(path, noise))
        return noise

    def _follow_host(self, subject: Subject, pair: Pair, shadow: Shadow | None) -> None:
        """No twin sees what NumPy computes from results. So such an input is its own twin."""
        history, path = self._histories[subject], pair.leaf.path
        if _has_drifted(pair):
            self.from_host.add(path)
        history[path] = history[path].at_least(Noise(pair.gap, pair.gap))
        if not shadow:
            self._shadows.by_contents.put(pair.contents, shadow := Shadow(Source.HOST))
        shadow.spread = _spread(pair, pair.gap)


def _has_drifted(pair: Pair) -> bool:
    return pair.gap > THRESHOLD * noises.of_storage(pair) * pair.size


def _spread(pair: Pair, distance: float) -> float:
    return min(distance / pair.size, _LARGEST_SPREAD) if pair.size else 0.0


def _tolerated(pair: Pair, tolerance: Tolerance) -> float:
    leaf, (rtol, atol) = pair.leaf, tolerance
    if not (leaf.is_float and leaf.is_alike and pair.old.not_finite == pair.new.not_finite):
        return 0.0
    two_places = 4 * noises.of_storage(pair) * (jnp.dtype(leaf.old.dtype).itemsize < 4)
    return (rtol and max(rtol, two_places)) * pair.size + atol
