"""Which arrays travel through a loop or out of a branch: those that the function writes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

import jax

from compat._core.call.outcome import Outcome, Output
from compat._transforms._shared.retry import Retry, settle
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ControlFlowError
from compat_engine.objects.layout import PLAIN, Layout, Slot, listing

T = TypeVar("T")


def uncached(step: Callable[..., T]) -> Callable[..., T]:
    """So that JAX runs it in each attempt, and does not take the last one's trace."""
    return lambda *args: step(*args)


class WriteSet:
    """Grows until it covers what the traces write. The other leaves stay constants."""

    def __init__(
        self,
        layout: Layout,
        leaves: Sequence[object],
        carry: Slot = -1,
        stacked: Collection[int] = (),
    ) -> None:
        self._layout, self._leaves, self._stacked = layout, leaves, stacked
        # Guessing that the plain arrays of a carry change saves a retry in most loops.
        guess = [i for i in layout.leaves_below(carry) if layout.entries[i].context & PLAIN]
        if jax_adapter.jit_is_disabled():  # a retry would run the user's function again
            guess = [index for index in layout.leaves if index not in stacked]
        self.indices = sorted(i for i in guess if not jax_adapter.is_ref(self._leaf(i)))
        self._types: dict[int, dict[str, None]] = defaultdict(dict)
        self._in_user_code = False
        self._missing: set[int] | None = None
        """During a rehearsal, the writes that it has found."""
        self.outcomes: list[Outcome] = []

    def _leaf(self, index: int) -> object:
        return self._leaves[self._layout.leaf_numbers[index]]

    def initial(self) -> list[object]:
        return [self._leaf(index) for index in self.indices]

    def leaves_with(self, state: Sequence[object], skip: Collection[int] = ()) -> list[object]:
        leaves = list(self._leaves)
        for index, value in zip(self.indices, state, strict=True):
            if index not in skip:
                leaves[self._layout.leaf_numbers[index]] = value
        return leaves

    def step(
        self,
        function: Callable[..., Output],
        leaves: Sequence[object],
    ) -> tuple[list[object], dict[int, object]]:
        """Run the function. Returns the new state, and all its outputs by entry."""
        self._in_user_code = True
        outcome, values = function(*leaves)
        self._in_user_code = False
        needed = set(outcome.changes.writes).difference(self._stacked)
        if not needed.issubset(self.indices):
            if self._missing is None:
                raise Retry(sorted(needed.union(self.indices)))
            self._missing |= needed
        self.outcomes.append(outcome)
        outputs = dict(zip(outcome.changes.outputs, values, strict=True))
        numbers = self._layout.leaf_numbers
        state = [outputs.get(index, leaves[numbers[index]]) for index in self.indices]
        self.expect((*zip(self.indices, state, strict=True), *outputs.items()))
        return state, outputs

    def expect(self, values: Iterable[tuple[int, object]]) -> None:
        """Note values that must have one type, in case JAX finds that they do not."""
        for index, value in values:
            self._types[index][jax_adapter.describe(value)] = None

    def _rehearse(self, run: Callable[[], object]) -> None:
        """A trace that `Retry` ends keeps the tracers around it alive, which JAX calls a leak."""
        self._missing = set(self.indices)
        jax.eval_shape(run)
        self.indices, self._missing = sorted(self._missing), None

    def settle(self, run: Callable[[], T], between: str) -> T:
        def attempt(indices: list[int]) -> T:
            self.indices = indices
            self.outcomes.clear()
            self._types.clear()
            return run()

        try:
            if jax_adapter.checks_leaks() and not jax_adapter.jit_is_disabled():
                self._rehearse(run)
            return settle(attempt, self.indices)
        except TypeError:
            differing = [(i, seen) for i, seen in self._types.items() if len(seen) > 1]
            if self._in_user_code or not differing or not self.outcomes:
                raise
            names = self.outcomes[-1].changes.after
            lines = [f"{names.name(index)}: {' and '.join(seen)}" for index, seen in differing]
            raise ControlFlowError(
                f"Arrays must keep their shape and type between {between}:{listing(lines)}"
                "Cast or reshape the new value to match."
            ) from None
