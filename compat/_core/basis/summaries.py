"""Snapshots of containers and NumPy arrays. Each equals an object that still holds the same."""

import itertools
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from compat_engine.objects import statics
from compat_engine.plan.contents import Contents

SEQUENCES = (list, tuple, deque)
CONTAINERS = (*SEQUENCES, OrderedDict, dict, set, frozenset)

MANY_ITEMS, MANY_BYTES = 20_000, 2**20
"""Beyond these, `jit` looks at a sample, since all of it would cost a millisecond at each call."""
_SAMPLE = 256


def plain_base(container: object) -> Any:
    """Its methods see what is stored, whatever a subclass has overridden."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def members(container: object) -> list[object]:
    """A dict's keys, and any other container's items."""
    return list(plain_base(container).__iter__(container))


def _typed(items: list[object]) -> object:
    return items, list(map(type, items))  # since 1 == 1.0 == True


class Atoms:
    """A container of numbers, strings and the like."""

    def __init__(self, container: Any) -> None:
        self._contents, self._summary = Contents(container), self._summarise(container)

    def _summarise(self, container: Any) -> object:
        values = dict.values(container) if issubclass(type(container), dict) else ()
        return type(container), _typed([*members(container), *values])

    def __eq__(self, other: object) -> bool:
        return self._contents.are_in(other) or self._summarise(other) == self._summary


class Bytes:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self._type = type(array), array.dtype, array.shape
        self._bytes = array.tobytes()

    def __eq__(self, other: Any) -> bool:
        if (type(other), other.dtype, other.shape) != self._type:
            return False
        if type(other) is not np.ndarray or not other.flags.c_contiguous or other.dtype.hasobject:
            return bool(other.tobytes() == self._bytes)
        return self._bytes.startswith(other.reshape(-1).view(np.uint8))  # which copies nothing


def sample_of_array(array: np.ndarray[Any, Any]) -> object:
    positions = np.linspace(0, array.size - 1, _SAMPLE, dtype=int)
    return type(array), array.dtype, array.shape, array.flat[positions].tobytes()


def sample_of_container(container: Any) -> object:
    """Only a list or a tuple can be sampled throughout. Others give their ends."""
    base = plain_base(container)
    size = base.__len__(container)
    if base in (list, tuple):
        items = list(base.__getitem__(container, slice(None, None, -(size // _SAMPLE + 1))))
    else:
        views = [base.keys(container), base.values(container)] if hasattr(base, "keys") else []
        ends = [*map(iter, views), *map(reversed, views)] or [base.__iter__(container)]
        items = [item for end in ends for item in itertools.islice(end, _SAMPLE // 4)]
    return type(container), size, _typed([x for x in items if type(x) in statics.BARREN])
