"""Tell rounding from a fault. There is one rule: a fault goes well beyond the twins."""

import dataclasses
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable

import numpy as np

from compat._tools.verify.comparing import noise as noises
from compat._tools.verify.comparing.noise import Noise
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.options import Tolerance
from compat._tools.verify.recording.events import Kind, Role, Subject
from compat._tools.verify.twins.shadows import Shadow, Shadows, Source

THRESHOLD = 5
"""Fixed on the first half of `benchmarks/faults.py`."""
_REMEMBERED = 100_000
_LARGEST_SPREAD = 0.5
"""So that a nudge changes no sign."""


@dataclasses.dataclass(slots=True)
class Ruling:
    """On the leaves of one side of an event that are not the same bit for bit."""

    allowed: dict[Pair, float] = dataclasses.field(default_factory=dict)
    """Those that pass for rounding, and how far they could have been off."""
    faults: list[Pair] = dataclasses.field(default_factory=list)
    dependent: list[Pair] = dataclasses.field(default_factory=list)
    """Computed from an earlier fault."""
    unknown: list[Pair] = dataclasses.field(default_factory=list)
    """The twins have lost track of these."""


class Judge:
    def __init__(self, tolerance: Tolerance | None, shadows: Shadows) -> None:
        self._tolerance, self._shadows = tolerance, shadows
        self._histories: dict[Subject, dict[str, Noise]] = defaultdict(dict)
        """Each leaf's largest noise so far."""
        self._accepted: OrderedDict[tuple[bytes, bytes], Noise] = OrderedDict()
        """By the two fingerprints. What one call returns, another is given, perhaps from a file."""
        self._sizes: dict[tuple[Subject, str], float] = {}
        self._plain_drift = 0.0
        """The largest relative gap of a call's plain data: what the host computes with."""
        self.largest_ratio = 0.0
        self.from_host: set[str] = set()

    def inputs(self, subject: Subject, pairs: list[Pair]) -> Ruling:
        self._shadows.host_spreads.clear()
        ruling = self._rule(subject, pairs, is_input=True)
        for pair in pairs:
            if shadow := self._shadows.get(pair.array):
                shadow.far = ()
        return ruling

    def outputs(self, subject: Subject, pairs: list[Pair]) -> Ruling:
        self._shadows.host_spreads.clear()
        ruling = self._rule(subject, pairs, is_input=False)
        if subject.kind is Kind.CALL:
            for pair in pairs:
                if (shadow := self._shadows.get(pair.array)) and shadow.source is Source.HOST:
                    shadow.source = Source.CALL
        return ruling

    def blame(self, pairs: Iterable[Pair]) -> None:
        """Whatever is computed from these differs for a reason that is known."""
        for pair in pairs:
            if not pair.is_identical and (shadow := self._shadow_of(pair)):
                shadow.source = Source.FAULT

    def _rule(self, subject: Subject, pairs: list[Pair], *, is_input: bool) -> Ruling:
        ruling, has_drifted = Ruling(), bool(self._accepted)
        for pair in pairs:
            shadow = self._shadows.get(pair.array)
            source = shadow.source if shadow else Source.HOST
            if pair.is_identical:
                if shadow and shadow.near and has_drifted and not is_input:
                    self._noise(subject, pair, shadow)  # An accuracy is often equal by luck.
                if shadow:  # The twins need not be ahead of a run that has not drifted.
                    shadow.near = shadow.far = ()
                    shadow.source = min(source, Source.CALL)
                continue
            is_from_host = is_input and source is Source.HOST
            if known := self._accepted.get(pair.key):
                ruling.allowed[pair] = max(THRESHOLD * known.distance, pair.gap)
                if is_from_host:
                    self._spread(pair, known.distance)
                continue
            if source is Source.FAULT:
                ruling.dependent.append(pair)
                continue
            noise = self._noise(subject, pair, shadow)
            ratio = noises.ratio(pair, noise)
            if ratio > THRESHOLD and is_from_host and pair.leaf.is_float:
                noise = noise.at_least(Noise(*[self._plain_drift * pair.size] * 2))
                if (ratio := noises.ratio(pair, noise)) <= THRESHOLD:
                    self.from_host.add(pair.leaf.path)
                    self._spread(pair, pair.gap)
            allowed = THRESHOLD * noise.distance if ratio <= THRESHOLD else 0.0
            if self._tolerance:  # Only what has grown out of it may pass it.
                allowed = max(allowed * has_drifted, self._tolerated(pair, self._tolerance))
            if pair.gap <= allowed:
                ruling.allowed[pair] = allowed
                self._remember(pair, noise)
            elif source is Source.LOST and pair.leaf.is_alike and not self._tolerance:
                ruling.unknown.append(pair)
                continue
            else:
                ruling.faults.append(pair)
            self.largest_ratio = max(self.largest_ratio, ratio)
        if ruling.allowed and not (ruling.faults or ruling.dependent):
            self._note_plain_drift(subject, ruling.allowed, is_input=is_input)
        return ruling

    def _noise(self, subject: Subject, pair: Pair, shadow: Shadow | None) -> Noise:
        noise = noises.measure(pair, shadow)
        if subject.kind is Kind.CALL:
            history, path = self._histories[subject], pair.leaf.path
            noise = history[path] = noise.at_least(history.get(path, noise))
        return noise

    def _tolerated(self, pair: Pair, tolerance: Tolerance) -> float:
        if not (pair.leaf.is_float and pair.leaf.is_alike):
            return 0.0
        if pair.old.not_finite != pair.new.not_finite:
            return 0.0
        is_narrow = np.dtype(pair.leaf.old.dtype).itemsize < 4
        two_places = 4 * noises.of_storage(pair) * is_narrow
        return (tolerance.rtol and max(tolerance.rtol, two_places)) * pair.size + tolerance.atol

    def _remember(self, pair: Pair, noise: Noise) -> None:
        self._accepted[pair.key] = noise
        if len(self._accepted) > _REMEMBERED:
            self._accepted.popitem(last=False)

    def _shadow_of(self, pair: Pair) -> Shadow | None:
        """None for what is not JAX's."""
        if isinstance(pair.array, np.ndarray):
            return None
        if not (shadow := self._shadows.get(pair.array)):
            self._shadows.put(pair.array, shadow := Shadow(Source.HOST))
        return shadow

    def _spread(self, pair: Pair, distance: float) -> None:
        """Start new twins for an array that has come from the host."""
        spread = min(distance / pair.size, _LARGEST_SPREAD) if pair.size else 0.0
        if shadow := self._shadow_of(pair):
            shadow.spread = spread
        else:
            self._shadows.host_spreads[pair.leaf.new.shape] = spread

    def _note_plain_drift(self, subject: Subject, pairs: Iterable[Pair], *, is_input: bool) -> None:
        gaps, sizes = [], []
        for pair in pairs:
            leaf = pair.leaf
            if leaf.is_float and leaf.role is Role.DATA:
                # A loss near zero is no more exact than it was.
                key, weight = (subject, leaf.path), math.sqrt(leaf.elements)
                self._sizes[key] = max(pair.size, self._sizes.get(key, 0.0))
                gaps.append(weight * pair.gap)
                sizes.append(weight * self._sizes[key])
        if whole := math.hypot(*sizes):
            self._plain_drift = max(self._plain_drift, math.hypot(*gaps) / whole)
