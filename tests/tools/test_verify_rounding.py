"""Rounding against faults, on an iteration in NumPy with rounding that the test controls."""

import numpy as np
import pytest

from compat._tools.verify.comparing.comparison import Comparison
from compat._tools.verify.options import RTOL, Tolerance
from compat._tools.verify.recording.events import Event, Kind, Leaf, Role, Subject
from compat._tools.verify.recording.reduction import fingerprints
from compat._tools.verify.recording.storage import Header, Writer

pytestmark = pytest.mark.slow  # No Flax takes part.
ROLES = {"m.w": Role.WEIGHT, "m.bias": Role.WEIGHT}


def reading(arrays):
    leaves = [
        Leaf((name,), "float32", array.shape, ROLES.get(name, Role.STATE))
        for name, array in arrays.items()
    ]
    return dict(zip(leaves, fingerprints([a.astype("f") for a in arrays.values()]), strict=True))


def events(start, advance, calls):
    for number in range(1, calls + 1):
        end = advance(start, number)
        subject = Subject(Kind.CALL, "step")
        yield Event(subject, number, "a.py:1", "jit", reading(start), reading(end), {})
        start = end


@pytest.fixture
def compare(tmp_path):
    def compare(start, recorded, current, calls, rtol=RTOL):
        writer = Writer(tmp_path / "a.rec", Header([], 1))
        for event in events(start, recorded, calls):
            writer.add(event)
        writer.finish(is_stopped=False)
        comparison = Comparison(writer.path, Tolerance(rtol, None if rtol else 0), None)
        for event in events(start, current, calls):
            comparison.see(event)
        return comparison.verdict(None, is_stopped=False)

    return compare


def chaos(seed, jump_at=None):
    """The logistic map, which magnifies differences by about 1.4 at each step."""
    noise = np.random.default_rng(seed)

    def advance(state, number):
        x = 3.7 * state["m.x"] * (1 - state["m.x"]) * (1 + 1e-7 * noise.normal(size=64))
        return {"m.x": x * (0.99 if number == jump_at else 1)}

    return advance


START = {"m.x": np.linspace(0.1, 0.9, 64)}


def test_rounding_that_grows_is_no_fault_and_is_reported(compare):
    assert compare(START, chaos(0), chaos(1), 5).outcome == "same"
    verdict = compare(START, chaos(0), chaos(1), 60)
    assert verdict.outcome == "rounding" and verdict.rounding.largest > 0.1
    assert 5 < verdict.rounding.first_call < verdict.rounding.blind_from_call < 60


def test_a_jump_amid_rounding_is_one(compare):
    assert compare(START, chaos(0), chaos(1, jump_at=8), 60).difference.number == 8


def test_no_tolerance_means_the_same_bits(compare):
    assert compare(START, chaos(0), chaos(0), 5, rtol=0).outcome == "same"
    assert compare(START, chaos(0), chaos(1), 5, rtol=0).difference.number == 1


def adam(seed, rate=1e-3, kink_at=None, bias_gradient=0.0):
    """`m.bias` has only rounding for a gradient, unless it is given one."""
    noise, data = np.random.default_rng(seed), np.random.default_rng(9)

    def advance(state, number):
        gradients = {".w": data.normal(size=64), ".bias": bias_gradient * data.normal(size=64)}
        gradients[".w"] += 0.01 * noise.normal(size=64) * (number == kink_at)
        end = {}
        for name, gradient in gradients.items():
            mu = 0.9 * state[f"o.opt_state.mu{name}"] + 0.1 * (
                gradient + 1e-7 * noise.normal(size=64)
            )
            end[f"o.opt_state.mu{name}"] = mu
            end[f"m{name}"] = state[f"m{name}"] - rate * mu / np.sqrt(np.mean(mu**2))
        return end

    return advance


WEIGHTS = {"m.w": START["m.x"], "m.bias": np.zeros(64)}
WEIGHTS |= {f"o.opt_state.mu.{name}": np.zeros(64) for name in ("w", "bias")}


def test_a_weight_that_only_rounding_moves_may_drift_and_hides_no_fault(compare):
    verdict = compare(WEIGHTS, adam(0), adam(1), 20)
    assert verdict.difference is None and "such as bias" in verdict.notes[0]
    found = compare(WEIGHTS, adam(0), adam(1, rate=1.01e-3), 20).difference
    assert (found.number, [leaf.path for leaf in found.leaves]) == (1, ["m.w"])


@pytest.mark.parametrize(("call", "outcome"), [(1, "different"), (7, "rounding")])
def test_a_tipped_gradient_is_rounding_once_the_function_has_agreed(compare, call, outcome):
    recorded, current = adam(0, bias_gradient=1), adam(1, kink_at=call, bias_gradient=1)
    assert compare(WEIGHTS, recorded, current, 20).outcome == outcome


@pytest.mark.parametrize(("rate", "decay"), [(1.01e-5, 0), (1e-5, 5e-7)])
def test_steps_too_small_to_judge_add_up(compare, rate, decay):
    def descent(rate, decay):
        gradient = np.random.default_rng(0).normal(size=64)
        return lambda state, _: {"m.w": state["m.w"] * (1 - decay) - rate * gradient}

    assert compare({"m.w": START["m.x"]}, descent(1e-5, 0), descent(rate, decay), 60).difference
