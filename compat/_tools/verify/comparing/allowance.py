"""Tell rounding from a fault, for the leaves on one side of one call.

Rounding grows out of the differences that are already there. A weight's step is judged as well as
its value, since a fault in an optimizer is large beside the step long before it is beside the
weight.
"""

import math
from typing import NamedTuple

import numpy as np

from compat._tools.verify.comparing import wording
from compat._tools.verify.comparing.gradients import Gradients, is_moment
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.comparing.series import Series, Step
from compat._tools.verify.options import ATOL, Tolerance
from compat._tools.verify.recording.events import Role
from compat._tools.verify.recording.fingerprint import WIDTH, cosine

GROWTH = 20
"""How much one call may magnify the drift of its inputs."""
_OWN_GROWTH = 4
"""How much a leaf's difference may grow over its recent ones."""
_STEP_TOLERANCES = 10
"""A step is a difference of two values, and so less exact than they are."""
_KINK, _LARGEST_KINK = 100, 0.5
"""Rounding now and then tips a ReLU or an argmax over. With a drift d, the chance that this changes
a gradient by more than x is about d / x**2, so `_KINK * sqrt(d)` is seldom passed."""
_CHANCE = 1e-3
"""Integers must be equal while the chance that one was tipped is below this."""
_MANY_WEIGHTS = 100_000
"""In such a model, even the rounding within its first call tips some."""
_PLAIN_ROUNDING, _LEAST_ROUNDING = 0.1, 0.01
"""What one call adds without a kink, at most and at least, as parts of `rtol`."""
_PARALLEL = 0.999
"""Two unrelated sketches have this cosine about once in 10**10 times."""


class Setting(NamedTuple):
    """What is known before the leaves are judged."""

    tolerance: Tolerance
    gradients: Gradients
    drift: float
    """The recent relative difference of a whole argument or result."""
    noise: float
    """The largest difference of a weight whose gradient is only rounding."""
    is_first_call: bool
    is_output: bool
    returned_gradients: set[str]


def tolerated(pair: Pair, tolerance: Tolerance) -> float:
    rtol, atol = tolerance
    return (rtol and max(rtol, 2 * pair.epsilon)) * pair.size + (ATOL if atol is None else atol)


def _kink(setting: Setting, *, is_large: bool) -> float:
    rtol, drift = setting.tolerance.rtol, setting.drift
    if is_large:
        drift = max(drift, rtol * _LEAST_ROUNDING)
    elif setting.is_first_call:  # What that gets wrong, the function would get wrong each time.
        return 0.0
    return min(_KINK * math.sqrt(drift), _LARGEST_KINK) if rtol else 0.0


class Allowance:
    def __init__(self, setting: Setting, leaves: list[tuple[Pair, Series | None]]) -> None:
        self._setting, self._rtol = setting, setting.tolerance.rtol
        self._steps = {pair: Step.between(series.last, pair) for pair, series in leaves if series}
        trained = {pair: step for pair, step in self._steps.items() if self._is_trained(pair)}
        self._largest_step = max((step.size for step in trained.values()), default=0.0)
        self._is_training = any(s.size for p, s in trained.items() if p.role is Role.WEIGHT)
        is_large = sum(pair.elements for pair, _ in leaves if pair.role.is_state) > _MANY_WEIGHTS
        self._kink = _kink(setting, is_large=is_large)
        has_reached_weights = (
            (is_large or setting.gradients.error > self._rtol * _PLAIN_ROUNDING)
            and (setting.is_output or not setting.gradients.are_applied)
            and not _are_scaled(trained)
        )
        self._weights_kink = self._kink if has_reached_weights else 0.0

    def fault(self, pair: Pair, series: Series | None) -> str:
        """What is wrong with the leaf, if rounding does not explain it."""
        if mismatch := wording.of_mismatch(pair):
            return mismatch
        if not pair.is_float:
            return "" if pair.error <= self._for_integers(pair) else wording.of_value(pair)
        is_far = pair.error > self._for_value(pair, series)
        if series is None:
            return wording.of_value(pair) if is_far else ""
        step = self._steps[pair]
        if self._is_trained(pair) and (pair.role.is_state or not is_far):
            is_far = is_far or self._is_systematic(pair, step, GROWTH * series.step_error)
            if pair.role.is_state and not is_far:
                is_far = step.error > self._for_step(pair, series, step)
            if is_far:
                return wording.of_step(pair, step)
            # Steps too small to tell from rounding add up. Beyond the tolerance, so does drift.
            whole, share = Step.between(series.first, pair), _STEP_TOLERANCES * self._rtol
            if pair.relative_error < self._rtol and self._is_systematic(pair, whole, share):
                return f"{wording.of_step(pair, whole)}, taking all its steps so far as one"
        return wording.of_value(pair) if is_far else ""

    def _is_gradient(self, pair: Pair) -> bool:
        return pair.path in self._setting.returned_gradients or is_moment(pair.path)

    def _is_trained(self, pair: Pair) -> bool:
        """Whether it may be a weight. Outside a Variable, that shows in its small steps."""
        if not pair.is_float or pair not in self._steps or self._is_gradient(pair):
            return False
        is_slow = pair.elements > 1 and self._steps[pair].size < pair.size / 2
        return pair.role.is_state or is_slow

    def _leeway(self, pair: Pair) -> float:
        return self._setting.gradients.leeway(pair.path) if self._rtol else 0.0

    def _kink_of(self, pair: Pair) -> float:
        """Other state than weights may be their average, but only where training is in sight."""
        is_unaffected = self._is_statistic(pair) and math.isinf(self._setting.gradients.error)
        return 0.0 if is_unaffected else self._weights_kink

    def _is_statistic(self, pair: Pair) -> bool:
        return pair.role is Role.STATE and not is_moment(pair.path)

    def _echo(self, pair: Pair) -> float:
        """The norm that makes a bias pointless has it in its running mean."""
        return _OWN_GROWTH * self._setting.noise if self._is_statistic(pair) else 0.0

    def _for_integers(self, pair: Pair) -> float:
        """Only a choice that the call makes can be tipped. Data and counters are exact."""
        is_counter = pair.role.is_state and pair.elements == 1
        if not (self._setting.is_output and self._rtol) or is_counter:
            return 0.0
        drift = self._setting.drift + self._setting.noise
        if GROWTH * drift * pair.elements > _CHANCE:
            return max(_KINK * math.sqrt(drift) * pair.size, 1.01 / math.sqrt(pair.elements))
        is_tally = pair.elements == 1 and pair.size * drift > _CHANCE
        return 1.01 if is_tally else 0.0

    def _for_value(self, pair: Pair, series: Series | None) -> float:
        setting = self._setting
        moved = self._steps[pair].size if series else pair.size
        allowed = tolerated(pair, setting.tolerance) + self._leeway(pair) * moved + self._echo(pair)
        if series:
            growth = GROWTH * min(max(series.sensitivity, 0.1), 1)
            allowed += growth * setting.drift * max(pair.size, series.size)
            allowed += _OWN_GROWTH * series.error
        else:
            allowed += GROWTH * setting.drift * pair.size
        if setting.is_output and pair.role is Role.DATA and not self._is_training:
            allowed += 2 * setting.noise * pair.size  # A running mean lags behind such a bias.
        if self._is_gradient(pair):
            return allowed + self._kink * pair.size
        if self._is_trained(pair):
            allowed += self._kink_of(pair) * moved
        if setting.is_output and pair.elements == 1:
            if _is_one_count(pair):
                allowed += self._kink * max(pair.size, 1)
            elif pair.role is Role.DATA and self._weights_kink:  # such as the gradient's norm
                allowed += min(self._kink / _KINK, setting.gradients.error) * pair.size
        return allowed

    def _for_step(self, pair: Pair, series: Series, step: Step) -> float:
        drift, last = self._setting.drift, series.last
        is_left_alone = last.old.digest == pair.old.digest or last.new.digest == pair.new.digest
        if self._setting.is_output and is_left_alone and self._is_statistic(pair):
            return tolerated(pair, self._setting.tolerance)  # by one run, as after a lost `eval()`
        share = _STEP_TOLERANCES * self._rtol + GROWTH * drift + _OWN_GROWTH * series.step_error
        share += self._kink_of(pair) + self._leeway(pair)
        inherited = 2 * (series.error + drift * pair.size) + self._echo(pair)
        return share * step.size + inherited + self._floor(pair) + self._rtol * self._largest_step

    def _floor(self, pair: Pair) -> float:
        return 4 * pair.epsilon * pair.size + (self._setting.tolerance.atol or 0.0)

    def _is_systematic(self, pair: Pair, step: Step, usual_share: float) -> bool:
        """A difference along the step or the weight, as from another learning rate or decay."""
        if pair.elements < WIDTH or step.error <= self._floor(pair) or self._echo(pair):
            return False
        if cosine(step.gap, step.recorded) > _PARALLEL:
            # Adam's correction of its first steps is rounded by up to half of the usual `rtol`.
            return step.error > (2 * self._rtol + usual_share) * step.size
        is_large = step.error > self._rtol * _LEAST_ROUNDING * pair.size and not self._is_statistic(
            pair
        )
        return is_large and cosine(step.gap, step.start) > _PARALLEL


def _are_scaled(steps: dict[Pair, Step]) -> bool:
    """Whether all the weights' steps are off by one factor, which no kink does."""
    if sum(pair.elements for pair in steps) < 2:
        return False
    gaps, recorded = zip(*((step.gap, step.recorded) for step in steps.values()), strict=True)
    return cosine(np.concatenate(gaps), np.concatenate(recorded)) > _PARALLEL


def _is_one_count(pair: Pair) -> bool:
    """Whether a scalar went from k/n to one count more or less, as an accuracy does."""
    if not 1e-6 < pair.error <= 1.001:
        return False
    counts = (1 / pair.error, pair.old.sketch[0] / pair.error)
    return all(abs(count - round(count)) < 0.01 for count in counts)
