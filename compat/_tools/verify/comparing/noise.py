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
_MOST_AHEAD = 4
"""A near twin goes on from at most this many times the true run's own drift."""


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


def of_twins(shadow: Shadow | None) -> list[Fingerprint]:
    """The near ones first."""
    arrays = [*shadow.near, *shadow.far] if shadow and shadow.near else []
    return list(map(Fingerprint.unpack, fresh_fingerprints(arrays)))


def measure(pair: Pair, twins: list[Fingerprint]) -> Noise:
    true, elements = pair.new, pair.leaf.elements
    floor = of_storage(pair) * pair.size
    if not (twins and elements):
        return Noise(floor, floor)
    distances, sizes = list(map(true.distance, twins)), [twin.size - true.size for twin in twins]
    distance = max(floor, *distances[:2])
    # Two twins are a poor sample of a few numbers, and may both miss a jump, as of an accuracy.
    if elements < WIDTH or max(distances) > 2 * FAR * distance:
        distance = max(distance, *distances)
    elif sizes[2:]:
        # One more sample for the norm, at a near twin's nudge. Being far out adds to both norms
        # alike, which their difference cancels.
        sizes[2:] = [(sizes[2] - sizes[3]) / (2 * FAR_NUDGE)]
    size = max(floor, distance / math.sqrt(elements), *map(abs, sizes))
    return Noise(distance, size, any(twin.not_finite != true.not_finite for twin in twins))


def rescaling(pair: Pair, twin: Fingerprint, noise: Noise) -> float:
    """For a near twin's drift. One that is far ahead hides faults, and one that lags invents some.

    It catches up only as far as twins have gone, or it would follow a fault. The noise of a few
    numbers is that of the far twins, which would follow it in turn.
    """
    distance = pair.new.distance(twin)
    least = min(pair.gap, noise.distance) if pair.leaf.elements >= WIDTH else 0.0
    return min(max(distance, least), _MOST_AHEAD * pair.gap) / distance if distance else 1.0


def ratio(pair: Pair, noise: Noise) -> float:
    """How many times as far from the recording as from its twins the leaf is."""
    if not (pair.leaf.is_alike and noise.distance):
        return math.inf
    if pair.old.not_finite != pair.new.not_finite and not noise.moves_not_finite:
        return math.inf
    return max(pair.gap / noise.distance, abs(pair.old.size - pair.new.size) / noise.size)
