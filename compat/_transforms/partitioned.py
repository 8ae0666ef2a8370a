"""Compiled calls whose donation and output options depend on what the function writes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from compat._core.boundary import Body, Outcome, Output, Retry
from tree_mode import jax_adapter
from tree_mode.layout import PLAIN, Flat

T = TypeVar("T")


class Partition(NamedTuple):
    donated: tuple[int, ...]
    """Positions in the flat arguments."""
    outputs: tuple[Any, ...] | None
    """The prefix of each output. None for as long as nothing is known about them."""


class Variant:
    def __init__(self, function: Any, donated: tuple[int, ...] = ()) -> None:
        self.function, self.donated = function, donated

    def arguments(self, flat: Flat, captured: Flat | None) -> Sequence[Any]:
        """The leaves, with a copy of each donated array that something else holds too."""
        leaves = flat.leaves
        if not self.donated:
            return leaves
        held = [*leaves, *captured.leaves] if captured else leaves
        if len(set(map(id, held))) == len(held):
            return leaves
        holders, safe = Counter(map(id, held)), list(leaves)
        for at in self.donated:
            if holders[id(leaves[at])] > 1 and isinstance(leaves[at], jax.Array):
                holders[id(leaves[at])] -= 1
                safe[at] = jnp.copy(leaves[at])
        return safe


class Direct:
    """For a call with no such options."""

    def __init__(self, function: Any) -> None:
        self.variant = Variant(function)

    def run(self, action: Callable[[Variant], T]) -> T:
        return action(self.variant)


class Partitioned(Direct):
    """Starts with a guess. A trace that disagrees is abandoned, and its partition is used."""

    def __init__(
        self,
        body: Body,
        wrap: Callable[[Callable[..., Output], Partition], Any],
        donated_roots: frozenset[int],
        check: Callable[[Callable[..., Output], Outcome, Sequence[Any]], None] | None = None,
    ) -> None:
        self._body, self._traced, self._wrap, self._check = body, body.traced_once(), wrap, check
        self._donatable = body.layout.leaves_below(*(body.layout.roots[r] for r in donated_roots))
        self._variants: list[tuple[Partition, Variant]] = []
        self.variant = self._variant(Partition((), None))

    def run(self, action: Callable[[Variant], T]) -> T:
        variant = self.variant
        while True:
            try:
                return action(variant)
            except Retry as retry:
                variant = self.variant = self._variant(retry.args[0])

    def _variant(self, partition: Partition) -> Variant:
        for known, variant in self._variants:
            if known == partition:
                return variant

        def checked(*leaves: Any) -> Output:
            outcome, values = self._traced(*leaves)
            if (found := self._partition(outcome, leaves)) != partition:
                raise Retry(found)
            if self._check:
                self._check(self._traced, outcome, leaves)
            return outcome, values

        variant = Variant(self._wrap(self._body.named(checked), partition), partition.donated)
        self._variants.append((partition, variant))
        return variant

    def _partition(self, outcome: Outcome, leaves: Sequence[Any]) -> Partition:
        """Plain arrays are donated as in JAX. State is donated only if it gets a new value."""
        changes = outcome.changes
        layout, written = changes.before, set(changes.writes)
        donated = (
            layout.leaf_numbers[index]
            for index in self._donatable
            if index in written or layout.entries[index].context & PLAIN
        )
        arrays = sorted(at for at in donated if not jax_adapter.is_ref(leaves[at]))
        return Partition(tuple(arrays), tuple(outcome.output_prefixes()))
