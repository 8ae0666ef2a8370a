"""How far rounding alone moves a leaf, as the twins show."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.recording import precision
from compat._tools.verify.recording.fingerprint import WIDTH, Fingerprint
from compat._tools.verify.recording.reduction import fresh_fingerprints
from compat._tools.verify.twins.shadows import FAR, Shadow

_OF_FINGERPRINTS = precision.of_dtype(jnp.float32)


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


def measure(pair: Pair, shadow: Shadow | None) -> Noise:
    true, elements = pair.new, pair.leaf.elements
    floor = of_storage(pair) * pair.size
    if shadow is None or not shadow.near:
        return Noise(floor, floor)
    twins = list(map(Fingerprint.unpack, fresh_fingerprints([*shadow.near, *shadow.far])))
    distances = list(map(true.distance, twins))
    distance, far_distance = max(floor, *distances[:2]), max(distances)
    # Two twins are a poor sample of a few numbers, and may both miss a jump, as of an accuracy.
    if elements < WIDTH or far_distance > 2 * FAR * distance:
        distance = max(distance, far_distance)
    size = max(floor, distance / math.sqrt(elements), *(abs(t.size - true.size) for t in twins))
    return Noise(distance, size, any(twin.not_finite != true.not_finite for twin in twins))


def ratio(pair: Pair, noise: Noise) -> float:
    """How many times as far from the recording as from its twins the leaf is."""
    if not (pair.leaf.is_alike and noise.distance):
        return math.inf
    if pair.old.not_finite != pair.new.not_finite and not noise.moves_not_finite:
        return math.inf
    return max(pair.gap / noise.distance, abs(pair.old.size - pair.new.size) / noise.size)
