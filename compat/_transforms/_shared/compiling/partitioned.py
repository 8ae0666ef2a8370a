"""Compiled calls whose donation and output options depend on what the function writes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from compat._core.call.boundary import Body, finish
from compat._core.call.outcome import Outcome, Output
from compat._core.function import Function
from compat._transforms._shared.compiling.donation import Donation, sized_like
from compat._transforms._shared.retry import Retry, settle
from compat_engine.adapters import jax_adapter
from compat_engine.backend import Placement
from compat_engine.changes.targets import Targets
from compat_engine.changes.write_back import despite_interrupts, salvage
from compat_engine.objects.layout import PLAIN, Flat

T = TypeVar("T")


class Partition(NamedTuple):
    donated: tuple[int, ...] = ()
    """Positions in the flat arguments."""
    outputs: tuple[object, ...] | None = None
    """The prefix of each output. None for as long as nothing is known about them."""
    written: tuple[int, ...] = ()
    """The positions of the leaves that get a new value, if anything is donated."""
    watched: tuple[int, ...] = ()
    """Those of them that might share their memory with state that is only read."""
    targets: Targets | None = None
    """What the write-back changes, if anything is donated. It must not be refused afterwards."""


class Variant:
    """The JAX function for one partition."""

    def __init__(self, function: Any, donation: Donation | None = None) -> None:
        self.function, self._donation = function, donation

    def call(
        self,
        flat: Flat,
        captured: set[int],
        placement: Placement | None = None,
        function: Function | None = None,
    ) -> object:
        """Run it, or a compiled `function` of it, and write back."""
        function, donation = function or self.function, self._donation
        if donation is None:
            outcome, values = function(*flat.leaves)
            return finish(flat, outcome, values, placement)[0]
        leaves = donation.safe(flat, captured)
        outputs: list[Output] = []
        try:
            # A signal that came during the call is raised only after `extend` has kept the output.
            outputs.extend(itertools.starmap(function, (leaves,)))
            outcome, values = outputs[0]
            donation.note_written(values)
            return finish(flat, outcome, values, placement)[0]
        except (KeyboardInterrupt, SystemExit):
            if outputs:  # then they are all that is left of the state
                despite_interrupts(lambda: finish(flat, *outputs[0], placement))
            raise
        except Exception:  # as from the user's code that builds the result
            if outputs and donation.takes_state and not jax_adapter.is_tracing():
                outcome, values = outputs[0]
                salvage(flat, outcome.changes, values)
            raise


class Direct:
    """For a call with no such options."""

    def __init__(self, function: Function) -> None:
        self.variant = Variant(function)

    def run(self, action: Callable[..., T], *args: object) -> T:
        """Call `action` with the variant first. The next call starts from what this one learnt."""
        try:
            return action(self.variant, *args)
        except Retry as retry:
            guess = retry.args[0]

        def attempt(variant: Variant) -> T:
            self.variant = variant
            return action(variant, *args)

        return settle(attempt, guess)


class Partitioned(Direct):
    """Starts with a guess. A trace that disagrees is abandoned, and its partition is used."""

    def __init__(
        self,
        body: Body,
        wrap: Callable[[Callable[..., Output], Partition], Function],
        donated_roots: frozenset[int],
        check: Callable[[Callable[..., Output], Outcome, Sequence[Any]], None] | None = None,
    ) -> None:
        self._body, self._traced, self._wrap, self._check = body, body.traced_once(), wrap, check
        self._donatable = body.layout.leaves_below(*(body.layout.roots[r] for r in donated_roots))
        self._variants: list[tuple[Partition, Variant]] = []
        self.variant = self._variant(Partition())

    def _variant(self, partition: Partition) -> Variant:
        for known, variant in self._variants:
            if known == partition:
                return variant

        def require_partition(outcome: Outcome, leaves: Sequence[object]) -> None:
            if (found := self._partition(outcome, leaves)) != partition:
                raise Retry(self._variant(found))

        def checked(*leaves: object) -> Output:
            if jax_adapter.checks_leaks():  # see `WriteSet._rehearse`
                require_partition(jax.eval_shape(self._traced, *leaves)[0], leaves)
            outcome, values = self._traced(*leaves)
            require_partition(outcome, leaves)
            if self._check:
                self._check(self._traced, outcome, leaves)
            return outcome, values

        function = self._wrap(self._body.named(checked), partition)
        variant = Variant(function, self._donation(partition))
        self._variants.append((partition, variant))
        return variant

    def _donation(self, partition: Partition) -> Donation | None:
        if not partition.targets:
            return None
        read = self._only_read(partition.written)
        return Donation(
            partition.donated, partition.written, read, partition.watched, partition.targets
        )

    def _only_read(self, written: Sequence[int]) -> list[int]:
        layout = self._body.layout
        state = {at for at, i in enumerate(layout.leaves) if not layout.entries[i].context & PLAIN}
        return sorted(state.difference(written))

    def _partition(self, outcome: Outcome, leaves: Sequence[object]) -> Partition:
        """Plain arrays are donated as in JAX. State is donated only if it gets a new value."""
        changes = outcome.changes
        layout, written = changes.before, set(changes.writes)
        donated = (
            layout.leaf_numbers[index]
            for index in self._donatable
            if index in written or layout.entries[index].context & PLAIN
        )
        arrays = sorted(at for at in donated if not jax_adapter.is_ref(leaves[at]))
        partition = Partition(tuple(arrays), tuple(outcome.output_prefixes()))
        if not arrays:
            return partition
        positions = tuple(layout.leaf_numbers[index] for index in changes.writes)
        watched = tuple(sized_like(leaves, positions, self._only_read(positions)))
        return partition._replace(
            written=positions, watched=watched, targets=changes.destinations.targets
        )
