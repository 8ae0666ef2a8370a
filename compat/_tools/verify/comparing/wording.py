"""Say how a leaf differs."""

import math

import numpy as np
from numpy.typing import ArrayLike

from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.recording.events import Role

_PARALLEL = 0.999
"""Two unrelated sketches have this cosine about once in 10**10 times."""


def percent(share: float) -> str:
    if share < 1e-3:
        return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"
    return f"{100 * share:,.{0 if share >= 0.1 else 2}f}%"


def of_difference(pair: Pair, before: Pair | None) -> str:
    """`before` is the leaf as the call was given it."""
    leaf = pair.leaf
    if not leaf.is_alike:
        old, new = (f"{side.dtype}{list(side.shape)}" for side in (leaf.old, leaf.new))
        return f"was {old}, is {new}"
    had, has = pair.old.not_finite, pair.new.not_finite
    if had != has:
        which = "other" if had and has else "new" if has else "lost its"
        return f"has {which} NaNs, infinities or masks"
    if leaf.role is Role.RANDOM and leaf.old.dtype.startswith("key"):
        return "is another key"
    return _of_step(pair, before) if before and leaf.role is Role.WEIGHT else _of_value(pair)


def _of_value(pair: Pair) -> str:
    if pair.leaf.elements == 1 and "complex" not in pair.leaf.old.dtype:
        return f"was {pair.old.sketch[0] + 0.0:.7g}, is {pair.new.sketch[0] + 0.0:.7g}"
    if pair.relative_gap < 1e-7:
        return "differs in its last bits"
    text = f"differs by {percent(pair.relative_gap)}"
    if not pair.old.size:
        return "was zero, and is not"
    ratio = pair.new.size / pair.old.size
    if abs(ratio - 1) < 1e-6 and pair.relative_gap > 0.01:
        return f"{text}, with the same norm, as after a permutation"
    cosine = _cosine(pair.old.sketch, pair.new.sketch)
    if abs(ratio - 1) > 1e-3 and abs(cosine) > 1 - 1e-9:
        return f"is {math.copysign(ratio, cosine):.4g} times what it was"
    return text


def _of_step(pair: Pair, before: Pair) -> str:
    recorded = np.subtract(pair.old.sketch, before.old.sketch)
    beyond = np.subtract(pair.new.sketch, before.new.sketch) - recorded
    if pair.old.digest == before.old.digest or not recorded.any():
        return f"{_of_value(pair)}; in the recording it stayed as it was"
    share, cosine = math.hypot(*beyond) / math.hypot(*recorded), _cosine(beyond, recorded)
    if abs(cosine) > _PARALLEL and share * cosine > -0.99:
        return f"its step is {percent(share)} {'larger' if cosine > 0 else 'smaller'}"
    return f"{_of_value(pair)}, which is {percent(share)} of its step"


def _cosine(first: ArrayLike, second: ArrayLike) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float(np.dot(first, second)) / lengths if lengths else 0.0
