"""What is kept of an array: 48 bytes, whatever its size. This module imports no JAX."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WIDTH = 8
_PACKED = struct.Struct(f"<{WIDTH + 1}f4x2I")
_LARGEST = float(np.finfo(np.float32).max)
_ROOT_OF_WIDTH = math.sqrt(WIDTH)


class Fingerprint(NamedTuple):
    """Sizes are those of a typical element: root mean squares, over the finite ones."""

    sketch: Sequence[float]
    """Random projections, with weights that depend on an element's position alone. They are linear,
    so the distance between two sketches estimates that between the arrays."""
    size: float
    digest: int
    """Of the bits."""
    not_finite: int
    """A digest of where NaNs, infinities and masks are. Zero if there are none."""

    def pack(self) -> bytes:
        floats = np.clip([*self.sketch, self.size], -_LARGEST, _LARGEST)
        return _PACKED.pack(*floats, self.digest, self.not_finite)

    @classmethod
    def unpack(cls, packed: bytes) -> "Fingerprint":
        fields = _PACKED.unpack(packed)
        return tuple.__new__(cls, (fields[:WIDTH], *fields[WIDTH:]))

    def distance(self, other: "Fingerprint") -> float:
        """The size of the arrays' difference: exact for scalars, else mostly within a third."""
        return math.dist(self.sketch, other.sketch) / _ROOT_OF_WIDTH
