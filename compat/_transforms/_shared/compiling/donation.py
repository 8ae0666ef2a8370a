"""Donating only memory that nothing else in the call still needs."""

import math
import operator
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from compat_engine.adapters import access, jax_adapter
from compat_engine.changes.targets import Targets
from compat_engine.objects.layout import Flat
from compat_engine.plan.picking import picker
from compat_engine.plan.shape import distinct


def _is_buffer(value: object) -> bool:
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax_adapter.Tracer)
    return is_array and not jax_adapter.is_ref(value) and not value.is_deleted()  # type: ignore[attr-defined]


def _addresses(value: object) -> list[int]:
    return jax_adapter.buffer_addresses(value) if _is_buffer(value) else []


_Remembered = list[weakref.ref[object]]
_DEAD: weakref.ref[object] = weakref.ref(set[None]())
"""Stands for a value that has no buffer."""


def _remember(values: Sequence[object]) -> _Remembered:
    return [weakref.ref(x) if isinstance(x, jax.Array) else _DEAD for x in values]


def _are(values: Sequence[object], remembered: _Remembered) -> bool:
    alive = map(weakref.ref.__call__, remembered)
    return len(values) == len(remembered) and all(map(operator.is_, values, alive))


def _bytes(value: object) -> object:
    kind = jax_adapter.typeof(value)
    return math.prod(kind.shape) * kind.dtype.itemsize


def sized_like(leaves: Sequence[object], written: Sequence[int], read: Sequence[int]) -> list[int]:
    """The written leaves that could be another name for one that is only read."""
    sizes = {_bytes(leaves[at]) for at in read}
    return [at for at in written if _bytes(leaves[at]) in sizes]


class Donation:
    """Copies each donated array that is also another argument, or shares its memory with state."""

    def __init__(
        self,
        donated: tuple[int, ...],
        written: Sequence[int],
        read: Sequence[int],
        watched: Sequence[int],
        targets: Targets,
    ) -> None:
        """The numbers are positions in the flat arguments. `watched` is what `sized_like` gives."""
        self._donated, self._has_read, self._targets = donated, bool(read), targets
        self._pick_read, self._pick_watched = picker(read), picker(watched)
        output_of = {at: number for number, at in enumerate(written)}
        self._pick_outputs = picker([output_of[at] for at in watched])
        self._plain = tuple(sorted(set(donated).difference(written)))
        self.takes_state = len(self._plain) < len(donated)
        self._read: tuple[_Remembered, frozenset[int]] | None = None
        self._outputs: _Remembered = []

    def safe(self, flat: Flat, captured: set[int]) -> Sequence[object]:
        """The leaves to pass. If the write-back would be refused, that happens now."""
        leaves, is_tracing = flat.leaves, jax_adapter.is_tracing()
        if is_tracing or access.thread.listener or self._targets.containers:
            self._targets.check(flat)
        if is_tracing:  # the enclosing call may yet be refused, and undone
            donated = {at for at in self._donated if _is_buffer(leaves[at])}
            return [jnp.copy(leaf) if at in donated else leaf for at, leaf in enumerate(leaves)]
        if not distinct(leaves) or (captured and not captured.isdisjoint(map(id, leaves))):
            leaves = self._without_repeats(leaves, captured)
        if self._has_read or self._read is None:
            leaves = self._without_shared_memory(leaves)
        return leaves

    def note_written(self, values: Sequence[object]) -> None:
        """Outputs have memory of their own. Asking for it would slow a step that is sharded."""
        if self._has_read:
            self._outputs = _remember(self._pick_outputs(values))

    def _without_repeats(self, leaves: Sequence[object], captured: set[int]) -> list[object]:
        holders, safe = Counter([*map(id, leaves), *captured]), list(leaves)
        for at in self._donated:
            leaf = leaves[at]
            if holders[id(leaf)] > 1 and isinstance(leaf, jax.Array):
                holders[id(leaf)] -= 1
                safe[at] = jnp.copy(leaf)
        return safe

    def _without_shared_memory(self, leaves: Sequence[Any]) -> Sequence[object]:
        read, known, suspects = self._pick_read(leaves), self._read, self._donated
        if known is None or not _are(read, known[0]):
            addresses = frozenset(address for leaf in read for address in _addresses(leaf))
            known = self._read = _remember(read), addresses
        elif _are(self._pick_watched(leaves), self._outputs):
            suspects = self._plain
        if not suspects:
            return leaves
        safe, taken = list(leaves), set[int]()
        for at in suspects:
            own = _addresses(leaves[at])
            if not (known[1].isdisjoint(own) and taken.isdisjoint(own)):
                safe[at] = jnp.copy(leaves[at])
            taken.update(own)
        return safe
