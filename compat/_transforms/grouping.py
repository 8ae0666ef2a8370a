"""For transforms that must be told the prefix of each output before the function has run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from compat._core.boundary import Body, Outcome, Output, Retry
from tree_mode import jax_adapter


class Grouped:
    """Returns the outputs as one list for each prefix that the options can give."""

    def __init__(self, body: Body, leaves: Sequence[Any], mapped: Sequence[int]) -> None:
        """Only the leaves at the `mapped` positions go through JAX. The others are captured."""
        self._body, self._leaves, self._mapped = body, leaves, mapped
        self.outcome: Outcome | None = None
        self.batched: list[bool] = []
        """Whether each output varied along a mapped axis."""

    def run(
        self,
        wrap: Callable[[Callable[..., Any], list[Any]], Any],
        prefixes: Iterable[Any],
        translate: Callable[[Outcome], list[Any]] = Outcome.output_prefixes,
    ) -> Output:
        known: list[Any] = []
        order: list[int] = []

        def learn(found: Iterable[Any]) -> None:
            known.extend(prefix for prefix in found if prefix not in known)

        def flat(*arrays: Any) -> list[list[Any]]:
            leaves = list(self._leaves)
            for at, array in zip(self._mapped, arrays, strict=True):
                leaves[at] = array
            outcome, values = self._body(*leaves)
            needed = translate(outcome)
            if any(prefix not in known for prefix in needed):
                learn(needed)  # only a function of the user's can give a prefix unannounced
                raise Retry
            self.outcome, order[:] = outcome, map(known.index, needed)
            self.batched = list(map(jax_adapter.is_batched, values))
            groups: list[list[Any]] = [[] for _ in known]
            for group, value in zip(order, values, strict=True):
                groups[group].append(value)
            return groups

        learn(prefixes)
        flat.__name__ = flat.__qualname__ = self._body.callee.name
        while True:
            try:
                groups = wrap(flat, list(known))(*(self._leaves[at] for at in self._mapped))
            except Retry:
                continue
            assert self.outcome is not None
            remaining = list(map(iter, groups))
            return self.outcome, [next(remaining[group]) for group in order]
