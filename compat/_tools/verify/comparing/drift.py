"""Follow how far the two runs have drifted apart, and judge each event against that."""

import dataclasses
import math
from collections import OrderedDict, defaultdict

from compat._tools.verify.comparing.allowance import GROWTH, Allowance, Setting, tolerated
from compat._tools.verify.comparing.gradients import Gradients, find_returned, is_moment
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.comparing.series import FADING, Series
from compat._tools.verify.comparing.verdict import LeafDifference, Rounding
from compat._tools.verify.options import ATOL, Tolerance
from compat._tools.verify.recording.events import Event, Kind, Role, Subject

_REMEMBERED = 100_000


class Drift:
    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance, self._gradients = tolerance, Gradients()
        self._series: dict[Subject, dict[str, Series]] = defaultdict(dict)
        self._latest: dict[tuple[str, tuple[int, ...]], Series] = {}
        self._accepted: OrderedDict[bytes, None] = OrderedDict()
        """What one call returns, another is given, and need not be judged again."""
        self._drift = self._noise = 0.0
        self.rounding: Rounding | None = None
        self.noisy_weights: set[str] = set()

    def judge_inputs(self, event: Event, call: int, inputs: list[Pair]) -> list[LeafDifference]:
        """The differences that are no rounding, the largest first."""
        return self._judge(event, call, inputs, set(), is_output=False)

    def judge_outputs(
        self, event: Event, call: int, inputs: list[Pair], outputs: list[Pair]
    ) -> list[LeafDifference]:
        returned = find_returned(inputs, outputs, is_grad=event.is_grad)
        self._gradients.learn(outputs, returned)
        return self._judge(event, call, outputs, returned, is_output=True)

    def _judge(
        self, event: Event, call: int, pairs: list[Pair], returned: set[str], *, is_output: bool
    ) -> list[LeafDifference]:
        is_call = event.subject.kind is Kind.CALL
        series = self._series[event.subject] if is_call else {}
        leaves = [(pair, self._history(series, pair, returned)) for pair in pairs]
        doubtful = [(p, s) for p, s in leaves if not (p.is_identical or p.key in self._accepted)]
        if doubtful:
            setting = Setting(
                tolerance=self._tolerance,
                gradients=self._gradients,
                drift=self._drift,
                noise=self._noise,
                is_first_call=is_call and event.number == 1,
                is_output=is_call and is_output,
                returned_gradients=returned,
            )
            allowance = Allowance(setting, leaves)
            found = [
                LeafDifference(pair.path, fault, pair.relative_error if pair.is_alike else None)
                for pair, history in doubtful
                if (fault := allowance.fault(pair, history))
            ]
            if found:
                return sorted(found, key=lambda it: (is_moment(it.path), -(it.size or math.inf)))
        for pair, history in leaves:
            if history:
                history.advance(pair, self._drift)
            series[pair.path] = history or Series.starting_at(pair)
            if pair.path not in returned:
                self._latest[pair.likeness] = series[pair.path]
        self._accept(pairs, call, returned)
        return []

    def _history(self, series: dict[str, Series], pair: Pair, returned: set[str]) -> Series | None:
        """A weight that is new here, as in a result, goes on from where it was last seen."""
        own = series.get(pair.path)
        if own and own.last.old_leaf.shape == pair.old_leaf.shape:
            return own
        is_named = pair.parts[1] and pair.path not in returned
        other = self._latest.get(pair.likeness) if is_named else None
        return other and dataclasses.replace(other)

    def _accept(self, pairs: list[Pair], call: int, returned: set[str]) -> None:
        errors: dict[str, float] = defaultdict(float)
        sizes: dict[str, float] = defaultdict(float)
        for pair in pairs:
            if not pair.is_identical:
                self._remember(pair)
            argument, rest = pair.parts
            is_gradient = pair.path in returned or is_moment(pair.path)
            is_noise = self._gradients.is_noise(pair.path) and not is_gradient
            is_echo = self._noise and pair.role is Role.STATE and not is_gradient
            if is_noise:
                self._noise = max(self._noise, pair.error)
            if pair.error > (tolerated(pair, self._tolerance) if pair.is_float else 0):
                if is_noise:
                    self.noisy_weights.add(rest.lstrip(".") or argument)
                elif not self._gradients.is_noise(pair.path):
                    self._note_rounding(pair, call)
            is_lone_scalar = pair.elements == 1 and not pair.role.is_state  # It may be near zero.
            if pair.is_float and not (is_lone_scalar or is_noise or is_echo):
                errors[argument] += pair.error**2 * pair.elements
                sizes[argument] += max(pair.size, ATOL) ** 2 * pair.elements
        drifts = [math.sqrt(errors[name] / size) for name, size in sizes.items() if size]
        self._drift = max([FADING * self._drift, *drifts])
        is_blind = GROWTH * self._drift + 2 * self._noise > 0.01
        if self.rounding and not self.rounding.blind_from_call and is_blind:
            self.rounding.blind_from_call = call + 1

    def _remember(self, pair: Pair) -> None:
        self._accepted[pair.key] = None
        self._accepted.move_to_end(pair.key)
        if len(self._accepted) > _REMEMBERED:
            self._accepted.popitem(last=False)

    def _note_rounding(self, pair: Pair, call: int) -> None:
        self.rounding = self.rounding or Rounding(call, 0.0, "")
        if pair.relative_error > self.rounding.largest:
            self.rounding.largest, self.rounding.path = pair.relative_error, pair.path
