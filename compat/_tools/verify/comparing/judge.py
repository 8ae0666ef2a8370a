"""Tell rounding from a fault. There is one rule: a fault goes well beyond the twins."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

import jax.numpy as jnp

from compat._tools.verify.comparing import noise as noises
from compat._tools.verify.comparing.noise import Noise
from compat._tools.verify.comparing.origins import Origins
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.options import Tolerance
from compat._tools.verify.recording.events import Kind, Role, Subject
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
    allowed: dict[Pair, float] = dataclasses.field(default_factory=dict)
    """Those that pass for rounding, and how far they could have been off."""
    faults: list[Pair] = dataclasses.field(default_factory=list)
    dependent: list[Pair] = dataclasses.field(default_factory=list)
    """Computed from an earlier fault."""
    unknown: list[Pair] = dataclasses.field(default_factory=list)
    """The twins have lost track of these."""
    has_inherited: bool = False
    """Whether a leaf's difference, and so its twins' drift, comes from an earlier call."""
    parted_by: str = ""
    """The path of a choice that rounding has changed, if the host now gives other data."""


class Judge:
    def __init__(self, tolerance: Tolerance | None, shadows: Shadows) -> None:
        self._tolerance, self._shadows = tolerance, shadows
        self._histories: dict[Subject, dict[str, Noise]] = defaultdict(dict)
        """Each leaf's largest noise so far."""
        self._accepted = Recent[object, float]()
        """What one call returns, another is given, and need not be judged again."""
        self._origins = Origins()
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
        ruling = Ruling(subject, pairs, is_input)
        for pair in pairs:
            shadow = self._shadows.get(pair.array)
            if pair.is_identical:
                if shadow and shadow.near and self._accepted and not is_input:
                    self._settle_twins(subject, pair, shadow)  # An accuracy may be equal by luck.
                if shadow:  # The twins need not be ahead of a run that has not drifted.
                    shadow.source, shadow.near, shadow.far = Source.FRESH, (), ()
            elif allowed := self._accepted.get(pair.key):
                ruling.allowed[pair] = allowed
                ruling.has_inherited = True
                if shadow and shadow.near and not shadow.scales:  # Its twins may have jumped.
                    self._settle_twins(subject, pair, shadow)
            else:
                self._judge(ruling, pair, shadow)
            if shadow and pair in ruling.allowed:
                shadow.source = max(shadow.source, Source.DRIFT)
            if shadow and is_input:
                shadow.far = ()
        if not (is_input or ruling.faults or ruling.dependent):
            self._origins.add(ruling.allowed)
        return ruling

    def _judge(self, ruling: Ruling, pair: Pair, shadow: Shadow | None) -> None:
        known = shadow or self._shadows.by_contents.get(pair.contents)
        source = known.source if known else Source.FRESH
        if source is Source.FAULT:
            ruling.dependent.append(pair)
            return
        is_new = ruling.is_input and source is Source.FRESH
        if is_new and shadow and pair.gap <= noises.of_storage(pair) * pair.size:
            shadow.near = ()  # As for equal bits: these are first weights, as good as exact.
        noise = self._settle_twins(ruling.subject, pair, shadow)
        # No twin sees what the host computes, so that may be as far off as what it was given.
        if is_from_host := is_new and noises.ratio(pair, noise) > THRESHOLD:
            drift = self._origins.drift(pair) * pair.size
            noise = noise.at_least(Noise(drift, drift))
        ratio = noises.ratio(pair, noise)
        allowed = THRESHOLD * noise.distance if ratio <= THRESHOLD else 0.0
        if self._tolerance:  # Only what has grown out of it may pass it.
            has_grown = source is Source.DRIFT or is_from_host
            allowed = max(allowed * has_grown, _tolerated(pair, self._tolerance))
        if pair.gap <= allowed:
            ruling.allowed[pair] = allowed
            ruling.has_inherited |= is_from_host or source > Source.FRESH
            self._accepted.put(pair.key, allowed)
            self._keep_spread(pair, noise, shadow, is_new=is_new, is_from_host=is_from_host)
        elif source is Source.LOST and pair.leaf.is_alike and not self._tolerance:
            ruling.unknown.append(pair)
            return
        elif is_from_host and self._origins.choice and pair.leaf.role is Role.DATA:
            ruling.parted_by = self._origins.choice
            return
        else:
            ruling.faults.append(pair)
        self.largest_ratio = max(self.largest_ratio, ratio)

    def _settle_twins(self, subject: Subject, pair: Pair, shadow: Shadow | None) -> Noise:
        """Adds their noise to the leaf's, which it returns, and sets where they go on from."""
        twins = noises.of_twins(shadow)
        noise = noises.measure(pair, twins)
        if subject.kind is Kind.CALL:
            history, path = self._histories[subject], pair.leaf.path
            noise = history[path] = noise.at_least(history.get(path, noise))
        if shadow:
            shadow.scales = [noises.rescaling(pair, twin, noise) for twin in twins[:2]]
        return noise

    def _keep_spread(
        self, pair: Pair, noise: Noise, shadow: Shadow | None, *, is_new: bool, is_from_host: bool
    ) -> None:
        """So that new twins can start from these numbers, where they turn up without any."""
        distance = pair.gap if is_new else max(pair.gap, noise.distance)
        spread = min(distance / pair.size, _LARGEST_SPREAD) if pair.size else 0.0
        if is_from_host and not self._tolerance:
            self.from_host.add(pair.leaf.path)
        if is_from_host and shadow:
            shadow.spread = spread
        if is_new or pair.leaf.elements > 1:  # Any 0.5 would pass for an accuracy of 0.5.
            self._shadows.by_contents.put(pair.contents, Shadow(Source.DRIFT, spread=spread))


def _tolerated(pair: Pair, tolerance: Tolerance) -> float:
    leaf, (rtol, atol) = pair.leaf, tolerance
    if not (leaf.is_float and leaf.is_alike and pair.old.not_finite == pair.new.not_finite):
        return 0.0
    two_places = 4 * noises.of_storage(pair) * (jnp.dtype(leaf.old.dtype).itemsize < 4)
    return (rtol and max(rtol, two_places)) * pair.size + atol
