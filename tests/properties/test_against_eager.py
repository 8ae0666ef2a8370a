"""The one rule, on random programs. COMPAT_TEST_EXAMPLES sets how many of them each test runs."""

import os

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, event, given, settings, strategies as st
from programs import (
    EDITS,
    STRAIGHT,
    TRANSFORMS,
    WRITES,
    build,
    graphs,
    items_of,
    nest,
    number,
    programs,
    reachable,
)
from support import MODES, Box, get, using

import compat

seeded = settings(
    max_examples=int(os.environ.get("COMPAT_TEST_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")


def picture(known, roots):
    """All state, and which object is where. `known` keeps detached objects in view."""
    nodes = [obj for obj in known if isinstance(obj, (Box, nnx.Variable))]
    objects = {id(obj): obj for obj in (*nodes, *reachable([*roots, *nodes]))}
    numbers = {key: at for at, key in enumerate(objects)}
    arrays = []

    def draw(value, top=False):
        if id(value) in numbers and not top:
            return numbers[id(value)]
        if isinstance(value, nnx.Variable):
            leaves, structure = jax.tree.flatten(get(value))
            arrays.extend(map(float, leaves))
            return type(value), structure, dict(value.get_metadata())
        if isinstance(value, jax.Array):
            arrays.append(float(value))
            return "array"
        children = items_of(value)
        return [(key, draw(child)) for key, child in children] if children else type(value)

    return [draw(obj, top=True) for obj in objects.values()], arrays


def has_aliases(roots):
    seen, stack = set(), list(roots)
    while stack:
        value = stack.pop()
        if isinstance(value, (Box, nnx.Variable)):
            if id(value) in seen:
                return True
            seen.add(id(value))
        stack.extend(child for _, child in items_of(value))
    return False


def check(graph, program, nesting, mode, may_refuse):
    roots, twins = build(graph), build(graph)
    known, known_twins = reachable(roots), reachable(twins)
    transformed, eager = nest(nesting, program, False), nest(nesting, program, True)
    for _ in range(2):  # the second call goes through the caches
        before = picture(known, roots)
        is_aliased = mode == "tree" and has_aliases(roots) and set(nesting) != {"twice"}
        try:
            with using(mode):
                got = transformed(*roots, number(0.5))
        except compat.CompatError:
            event("refused")
            assert may_refuse or is_aliased
            # A bare repetition is two calls, and the first may have succeeded.
            assert nesting[-1] == "twice" or picture(known, roots) == before
            return
        event("kept")
        assert not is_aliased
        np.testing.assert_allclose(got, eager(*twins, number(0.5)), rtol=1e-4)
        (shape, arrays), expected = picture(known, roots), picture(known_twins, twins)
        assert shape == expected[0]
        np.testing.assert_allclose(arrays, expected[1], rtol=1e-4)


def nestings(transforms):
    return st.lists(st.sampled_from(sorted(transforms)), min_size=1, max_size=3)


modes = st.sampled_from(sorted(MODES))


@seeded
@given(graphs, programs([op for op in WRITES if op != "renew list"]), nestings(TRANSFORMS), modes)
def test_writes_are_always_kept(graph, program, nesting, mode):
    check(graph, program, nesting, mode, may_refuse=False)


@seeded
@given(graphs, programs(WRITES + EDITS), nestings(STRAIGHT))
def test_legacy_mode_keeps_every_edit(graph, program, nesting):
    check(graph, program, nesting, "legacy", may_refuse=False)


@seeded
@given(graphs, programs(WRITES + EDITS), nestings(TRANSFORMS), modes)
def test_anything_is_kept_or_refused(graph, program, nesting, mode):
    check(graph, program, nesting, mode, may_refuse=True)
