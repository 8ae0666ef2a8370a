"""What is kept of an array: 48 bytes, whatever its size. This module imports no JAX."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Sketch = NDArray[np.float64]
WIDTH = 8
FAINT = 1e-5
"""Beside an array's largest element, one below this may be nothing but rounding."""
_PACKED = struct.Struct(f"<{WIDTH + 2}f2I")
_LARGEST = float(np.finfo(np.float32).max)


class Fingerprint(NamedTuple):
    """Sizes are those of a typical element: root mean squares, over the finite ones."""

    sketch: Sketch
    """Random projections, with weights that depend on an element's position alone. They are linear,
    so the distance between two sketches estimates that between the arrays."""
    size: float
    faint_share: float
    """Of the elements: those that are `FAINT`, and not zero."""
    digest: int
    """Of the bits."""
    not_finite: int
    """A digest of where NaNs, infinities and masks are. Zero if there are none."""

    def pack(self) -> bytes:
        floats = np.clip([*self.sketch, self.size, self.faint_share], -_LARGEST, _LARGEST)
        return _PACKED.pack(*floats, self.digest, self.not_finite)

    @classmethod
    def unpack(cls, packed: bytes) -> "Fingerprint":
        *sketch, size, faint_share, digest, not_finite = _PACKED.unpack(packed)
        return cls(np.array(sketch), size, faint_share, digest, not_finite)


def length(sketch: Sketch) -> float:
    """The size of the array with this sketch: exact for a scalar, else mostly within a third."""
    return float(np.sqrt(sketch @ sketch / WIDTH))


def cosine(first: Sketch, second: Sketch) -> float:
    """Without its sign."""
    lengths = float(np.sqrt((first @ first) * (second @ second)))
    return abs(float(first @ second)) / lengths if lengths else 0.0
