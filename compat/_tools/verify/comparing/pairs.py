"""One leaf, as it was recorded and as it is now."""

import functools
import math
import re
import sys

from compat._tools.verify.recording.events import Leaf
from compat._tools.verify.recording.fingerprint import Fingerprint, Sketch, length

_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}

_PATH = re.compile(r"(\w*(?:\[\d+\])*)(.*)", re.DOTALL)
_COUNTS = {"int32", "uint32"}
"""Flax's releases disagree about the sign of a metric's count."""


class Pair:
    def __init__(self, path: str, old: Leaf, new: Leaf, recorded: bytes, current: bytes) -> None:
        self.path, self.role, self.key = path, old.role, recorded + current
        self.old_leaf, self.new_leaf = old, new
        self.old, self.new = Fingerprint.unpack(recorded), Fingerprint.unpack(current)
        is_same_type = old.dtype == new.dtype or {old.dtype, new.dtype} == _COUNTS
        self.is_alike = is_same_type and old.shape == new.shape
        self.is_identical = self.is_alike and self.old.digest == self.new.digest
        self.elements = math.prod(old.shape)
        self.is_float = "float" in old.dtype or "complex" in old.dtype
        self.size = max(self.old.size, self.new.size)

    @functools.cached_property
    def parts(self) -> tuple[str, str]:
        """Such as `result[1]` and `.linear.kernel`."""
        match = _PATH.match(self.path)
        assert match
        return match[1], match[2]

    @property
    def likeness(self) -> tuple[str, tuple[int, ...]]:
        """The same for a weight in any argument or result, and for its gradient."""
        return self.parts[1], self.old_leaf.shape

    @property
    def epsilon(self) -> float:
        """Of the dtype, or of the sketch if that is coarser."""
        dtype = self.old_leaf.dtype
        return _EPSILONS.get(dtype, 2.0**-2 if dtype.startswith(("float8", "float4")) else 2.0**-23)

    @functools.cached_property
    def gap(self) -> Sketch:
        """The sketch of the difference. Sketches have rounding of their own, which digests lack."""
        return (self.new.sketch - self.old.sketch) * (not self.is_identical)

    @functools.cached_property
    def error(self) -> float:
        return 0.0 if self.is_identical else max(length(self.gap), sys.float_info.min)

    @property
    def relative_error(self) -> float:
        return self.error / self.size if self.size else 0.0
