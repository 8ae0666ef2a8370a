"""Plans in C and in Python accept the same objects, and give what a walk gives."""

import contextlib
import gc

import pytest
from hypothesis import assume, given, settings, strategies as st
from object_graphs import build, edits, models
from plans.structures import Meddler
from seeding import seeded

import compat
from compat_engine.objects.layout import ARGUMENT
from compat_engine.objects.walk import walk
from compat_engine.plan import native
from compat_engine.plan.planner import Planner

pytestmark = pytest.mark.skipif(not native.IS_IN_USE, reason="the C extension is not in use")
often = settings(seeded, max_examples=seeded.max_examples * 5)


def walked(model):
    with contextlib.suppress(compat.CompatError):
        return walk([model], ["m"], [ARGUMENT])


def parts(flat):
    return flat and (flat.layout, list(map(id, flat.objects)), list(map(id, flat.leaves)))


def planners(recipe):
    """One of each kind, both planned on other objects than those that they will be given."""
    assume(walked(model := build(recipe, [])))
    found = Planner(["m"], [ARGUMENT]), Planner(["m"], [ARGUMENT])
    for planner, halves in zip(found, (Planner.IN_PYTHON, Planner.IN_C), strict=True):
        planner.halves = halves
        planner.flatten([model])
    return found


def check_agreement(both, model):
    """Gives what they recognise."""
    in_python, in_c = (planner.recognise([model]) for planner in both)
    assert parts(in_c) == parts(in_python)
    assert in_c is None or parts(in_c) == parts(walked(model))
    return in_c


@often
@given(models, st.lists(edits, min_size=1, max_size=3))
def test_edits_between_calls(recipe, changes):
    both, model = planners(recipe), build(recipe, made := [])
    for _ in range(3):  # what comes again is checked in a quicker way
        assert check_agreement(both, model)
    for change in changes:
        change(made)
        check_agreement(both, model)
    assert check_agreement(both, build(recipe, []))


@often
@given(models, st.integers(0, 2), st.sampled_from([KeyboardInterrupt, MemoryError, KeyError]))
def test_eq_that_raises(recipe, comparisons, error):
    def fail():
        raise error

    both = planners(recipe := ("module", ["meddler", *recipe[1][1:]]))
    for planner in both:
        model, outcome = build(recipe, []), None
        with Meddler.armed(fail, after=comparisons) as calls:
            try:
                planner.recognise([model])
            except error:
                outcome = error
        assert outcome is (error if calls else None)
        assert calls or comparisons
        assert check_agreement(both, model)


@often
@given(models, st.integers(0, 2), edits)
def test_eq_that_changes_the_model(recipe, comparisons, change):
    both = planners(recipe := ("module", ["meddler", *recipe[1][1:]]))
    for planner in both:
        model, twin = build(recipe, made := []), build(recipe, [])
        before = parts(walked(model))  # only ids, so that the change can free the objects

        def meddle(made=made):
            change(made)
            made.clear()
            gc.collect(0)

        with Meddler.armed(meddle, after=comparisons):
            flat = planner.recognise([model])
        assert parts(flat) in (None, before, parts(walked(model)))
        check_agreement(both, model)
        assert check_agreement(both, twin)
