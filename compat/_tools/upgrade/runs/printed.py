"""Compare what two runs printed. `verify` sees nothing that is computed eagerly."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from compat._tools.verify.options import ATOL, RTOL

_NUMBER = re.compile(r"(?<![\w.])(-?(?:\d+\.?\d*(?:e[-+]?\d{1,3})?|nan\b|inf\b))")
_PLACE = re.compile(r"(?<=\.py):\d+")
_WARNING = re.compile(r"(?m)^.*\.py:\d+: \w*Warning: .*\n(  .*\n)?")
"""An edit moves the lines that a log names, and changes the one that a warning quotes."""

Column = tuple[str, int]
"""The words of a line, and the position of a number among them."""
_WORDS: Column = ("", -1)
"""This one has the words of each line."""


def columns(printed: str) -> dict[Column, list[tuple[str, str]]]:
    """Each number with its line."""
    found = defaultdict(list)
    for line in _WARNING.sub("", printed).splitlines():
        parts = _NUMBER.split(_PLACE.sub("", line))
        words = "#".join("".join(part.split()) for part in parts[::2])  # NumPy pads its numbers.
        found[_WORDS].append((words, line))
        for at, number in enumerate(parts[1::2]):
            found[words, at].append((number, line))
    return found


def first_difference(
    original: str, others: Iterable[str], candidate: str
) -> tuple[str, str] | None:
    """A line as it was and as it is, of a column that the `others` printed as the original did.

    The rest are times, paths and the like.
    """
    steady, now = columns(original), columns(candidate)
    for other in map(columns, others):
        steady = {
            column: values
            for column, values in steady.items()
            if len(values) == len(other[column]) and not _differing(values, other[column])
        }
    comparable = (column for column in steady if len(steady[column]) == len(now[column]))
    return next(filter(None, (_differing(steady[it], now[it]) for it in comparable)), None)


def _differing(olds: list[tuple[str, str]], news: list[tuple[str, str]]) -> tuple[str, str] | None:
    pairs = zip(olds, news, strict=True)
    return next(((was, now) for (old, was), (new, now) in pairs if not _is_close(old, new)), None)


def _is_close(old: str, new: str) -> bool:
    """A fraction may have been rounded the other way."""
    if old == new or not all("." in it and _NUMBER.fullmatch(it) for it in (old, new)):
        return old == new
    last_digit = 10.0 ** min(int(Decimal(text).as_tuple().exponent) for text in (old, new))
    return math.isclose(float(old), float(new), rel_tol=RTOL, abs_tol=max(ATOL, 1.5 * last_digit))
