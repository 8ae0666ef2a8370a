"""How far rounding alone moves a leaf, as the twins show."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.recording import precision
from compat._tools.verify.recording.fingerprint import WIDTH, Fingerprint
from compat._tools.verify.recording.reduction import fresh_fingerprints
from compat._tools.verify.twins.shadows import FAR, FAR_NUDGE, Shadow

_OF_FINGERPRINTS = precision.of_dtype(jnp.float32)
_LEAD = 4
"""How many times as far as the true run has drifted a near twin may go on from."""


class Noise(NamedTuple):
    distance: float = 0.0
    size: float = 0.0
    """Of the norm. Noise has no direction, so it changes that far less than a wrong factor does."""
    moves_not_finite: bool = False

    def at_least(self, other: "Noise") -> "Noise":
        distance, size = max(self.distance, other.distance), max(self.size, other.size)
        return Noise(distance, size, self.moves_not_finite or other.moves_not_finite)


def of_storage(pair: Pair) -> float:
    """What an array that comes from the host may have been rounded by, relative to its size."""
    leaf = pair.leaf
    return max(precision.of_dtype(leaf.old.dtype), _OF_FINGERPRINTS) if leaf.is_float else 0.0


def measure(pair: Pair, shadow: Shadow | None, earlier: Noise) -> Noise:
    """It also sets where the twins go on from."""
    true, elements = pair.new, pair.leaf.elements
    floor = of_storage(pair) * pair.size
    if shadow is None or not shadow.near:
        return Noise(floor, floor).at_least(earlier)
    twins = list(map(Fingerprint.unpack, fresh_fingerprints([*shadow.near, *shadow.far])))
    distances, sizes = list(map(true.distance, twins)), [twin.size - true.size for twin in twins]
    distance, is_small = max(floor, *distances[:2]), elements < WIDTH
    # Two twins are a poor sample of a few numbers, and may both miss a jump, as of an accuracy.
    if is_small or max(distances) > 2 * FAR * distance:
        distance = max(distance, *distances)
    elif shadow.far:  # Being far out adds to both norms alike, and that is no sample of anything.
        sizes[2:] = [(sizes[2] - sizes[3]) / (2 * FAR_NUDGE)]
    size = max(floor, distance / math.sqrt(elements), *map(abs, sizes))
    moves_not_finite = any(twin.not_finite != true.not_finite for twin in twins)
    noise = Noise(distance, size, moves_not_finite).at_least(earlier)
    least = 0.0 if is_small else min(pair.gap, noise.distance)
    shadow.reaches = [_reach(each, least, _LEAD * pair.gap) for each in distances[:2]]
    return noise


def _reach(distance: float, least: float, most: float) -> float:
    """A twin that has tipped a ReLU alone would hide faults, and one that has not would see some.

    It catches up only as far as noise is known to go, or it would follow a fault.
    """
    return min(max(distance, least), most) / distance if distance else 1.0


def ratio(pair: Pair, noise: Noise) -> float:
    """How many times as far from the recording as from its twins the leaf is."""
    if not (pair.leaf.is_alike and noise.distance):
        return math.inf
    if pair.old.not_finite != pair.new.not_finite and not noise.moves_not_finite:
        return math.inf
    return max(pair.gap / noise.distance, abs(pair.old.size - pair.new.size) / noise.size)
