from typing import Any

from numpy.typing import NDArray

def fingerprint(values: NDArray[Any], exact: NDArray[Any], lowest: float, /) -> bytes:
    """Packed, from an array's elements in float32 and 32 bits of each, both contiguous."""
