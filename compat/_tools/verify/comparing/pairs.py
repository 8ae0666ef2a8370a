"""One leaf, as it was recorded and as it is now."""

import math
import sys
from collections.abc import Iterable

from compat._tools.verify.recording.events import Leaf
from compat._tools.verify.recording.fingerprint import Fingerprint

_COUNTS = {"int32", "uint32"}
"""Flax's releases disagree about the sign of a metric's count."""


class Match:
    """What does not depend on the contents."""

    def __init__(self, path: str, old: Leaf, new: Leaf, old_at: int, new_at: int) -> None:
        self.path, self.old, self.new, self.old_at, self.new_at = path, old, new, old_at, new_at
        is_same_type = old.dtype == new.dtype or {old.dtype, new.dtype} == _COUNTS
        self.is_alike = is_same_type and old.shape == new.shape
        self.role, self.elements = old.role, math.prod(old.shape)
        self.likeness = old.shape, old.role, path.rpartition(".")[2]
        self.is_float = "float" in old.dtype or "complex" in old.dtype


class Pair:
    __slots__ = ("array", "gap", "is_identical", "key", "leaf", "new", "old", "size")

    def __init__(self, leaf: Match, recorded: bytes, current: bytes, array: object) -> None:
        self.leaf, self.array = leaf, array
        self.old, self.new = old, new = Fingerprint.unpack(recorded), Fingerprint.unpack(current)
        self.key = old.digest, new.digest, leaf.elements
        self.is_identical = leaf.is_alike and old.digest == new.digest
        self.size = max(old.size, new.size)
        # Sketches have rounding of their own, which digests lack.
        self.gap = 0.0 if self.is_identical else max(old.distance(new), sys.float_info.min)

    @property
    def contents(self) -> tuple[int, int]:
        """Of the current array, wherever it lies."""
        return self.new.digest, self.leaf.elements

    @property
    def relative_gap(self) -> float:
        return self.gap / self.size if self.size else 0.0


def share(parts: Iterable[tuple[Pair, float, float]]) -> float:
    """From a gap and a size for each leaf, the relative gap of all their elements together.

    No element weighs more than one of the largest array, or a count could outweigh the weights.
    """
    leaves = [(pair.leaf.elements, size, gap) for pair, gap, size in parts if size]
    _, cap, _ = max(leaves, default=(0, 0, 0))
    weighed = [(math.sqrt(count) * min(size, cap), gap / size) for count, size, gap in leaves]
    whole = math.hypot(*(weight for weight, _ in weighed))
    return (
        math.hypot(*(weight * relative for weight, relative in weighed)) / whole if whole else 0.0
    )
