"""For transforms that must be told the prefix of each output before the function has run."""

from collections.abc import Callable, Iterable, Sequence

from compat._core.call.boundary import Body
from compat._core.call.outcome import Outcome, Output
from compat._core.function import Function
from compat._transforms._shared.retry import Retry, settle
from compat_engine.adapters import jax_adapter
from compat_engine.prefixes.specs import Spec


class Grouped:
    """Returns the outputs as one list for each prefix that the options can give."""

    def __init__(self, body: Body, leaves: Sequence[object], mapped: Sequence[int]) -> None:
        """Only the leaves at the `mapped` positions go through JAX. The others are captured."""
        self._body, self._leaves, self._mapped = body, leaves, mapped
        self.outcome: Outcome | None = None
        self.batched: list[bool] = []
        """Whether each output varied along a mapped axis."""

    def run(
        self,
        wrap: Callable[[Function, list[Spec]], Function],
        prefixes: Iterable[Spec],
        translate: Callable[[Outcome], list[Spec]] = Outcome.output_prefixes,
    ) -> Output:

        def attempt(known: list[Spec]) -> Output:
            order: list[int] = []

            def flat(*arrays: object) -> list[list[object]]:
                leaves = list(self._leaves)
                for at, array in zip(self._mapped, arrays, strict=True):
                    leaves[at] = array
                outcome, values = self._body(*leaves)
                needed = translate(outcome)
                if any(prefix not in known for prefix in needed):
                    # Only a function of the user's can give a prefix unannounced.
                    raise Retry(_distinct([*known, *needed]))
                self.outcome, order[:] = outcome, map(known.index, needed)
                self.batched = list(map(jax_adapter.is_batched, values))
                groups: list[list[object]] = [[] for _ in known]
                for group, value in zip(order, values, strict=True):
                    groups[group].append(value)
                return groups

            groups = wrap(self._body.as_users(flat), list(known))(
                *(self._leaves[at] for at in self._mapped)
            )
            assert self.outcome is not None
            remaining = list(map(iter, groups))
            return self.outcome, [next(remaining[group]) for group in order]

        return settle(attempt, _distinct(prefixes))


def _distinct(prefixes: Iterable[Spec]) -> list[Spec]:
    """Not by a set: a prefix need not be hashable."""
    found: list[Spec] = []
    found.extend(prefix for prefix in prefixes if prefix not in found)
    return found
