"""Selecting many items of a sequence in one call that runs no bytecode per item."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    """Gives a tuple or a slice of the sequence, also for one position or none."""
    start = positions[0] if positions else 0
    if list(positions) == list(range(start, start + len(positions))):
        return operator.itemgetter(slice(start, start + len(positions)))
    return operator.itemgetter(*positions)
