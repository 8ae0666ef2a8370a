"""Keep account of how small a fault could have been seen, and of how far rounding grew."""

from collections.abc import Iterable

from compat._tools.verify.comparing.judge import THRESHOLD, Ruling
from compat._tools.verify.comparing.pairs import Pair, share
from compat._tools.verify.comparing.verdict import BLIND, SMALL_FAULT, Rounding, Sensitivity
from compat._tools.verify.options import ATOL, RTOL
from compat._tools.verify.recording.events import Event, Role, Subject


class Account:
    def __init__(self) -> None:
        self.functions: dict[Subject, Sensitivity] = {}
        self.rounding: Rounding | None = None
        self._blind_from: int | None = None
        self.blind: dict[str, None] = {}
        """The functions and classes with too much noise from their start."""
        self.noisy_leaves: set[str] = set()
        """Those that were nothing but noise in their function's first call."""

    def add_call(self, event: Event, call: int, inputs: Ruling, outputs: Ruling) -> None:
        known = {pair.key for pair in inputs.pairs}
        changed = [pair for pair in outputs.pairs if pair.key not in known]
        smallest = _share(changed, outputs.allowed)
        if not (function := self.functions.get(event.subject)):
            smallest = _in_first_call(smallest, changed, has_inherited=inputs.has_inherited)
            function = Sensitivity(event.subject.name, event.place, smallest)
            self.functions[event.subject] = function
            self.noisy_leaves.update(
                p.leaf.path for p in changed if outputs.allowed.get(p, 0) > p.size
            )
            if smallest > BLIND:
                self.blind[function.subject] = None
        function.calls += 1
        function.worst = max(function.worst, smallest)
        function.sharp_calls += function.worst <= SMALL_FAULT
        self._add_rounding(call, [*inputs.allowed, *outputs.allowed])
        if smallest > SMALL_FAULT:
            self._blind_from = self._blind_from or call
        if self.rounding:
            self.rounding.blind_from_call = self._blind_from

    def add_module(self, event: Event, call: int, state: Ruling) -> None:
        if not state.has_inherited and _share(state.pairs, state.allowed) > BLIND:
            self.blind[event.subject.name] = None
        self._add_rounding(call, state.allowed)

    def _add_rounding(self, call: int, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            if pair.gap > RTOL * pair.size + ATOL and pair.leaf.path not in self.noisy_leaves:
                self.rounding = self.rounding or Rounding(call, 0.0, "")
                if pair.relative_gap > self.rounding.largest:
                    self.rounding.largest, self.rounding.path = pair.relative_gap, pair.leaf.path


def _in_first_call(smallest: float, changed: list[Pair], *, has_inherited: bool) -> float:
    """Noisy twins are no reason to doubt a result that agrees. Any other would be "cannot tell"."""
    agreement = BLIND / THRESHOLD if has_inherited else SMALL_FAULT
    gaps = {pair: pair.gap for pair in changed if not pair.is_identical}
    return agreement if smallest > BLIND and _share(changed, gaps) <= agreement else smallest


def _share(pairs: list[Pair], allowed: dict[Pair, float]) -> float:
    """By how much these leaves together could have been off. Equal counters do not count."""
    return share(
        (pair, allowed.get(pair, 0.0), pair.size)
        for pair in pairs
        if pair.leaf.role is not Role.RANDOM and (pair.leaf.is_float or pair in allowed)
    )
