"""The one rule, on random programs."""

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import event, given, settings, strategies as st
from programs import (
    EDITS,
    STRAIGHT,
    TRANSFORMS,
    WRITES,
    build,
    graphs,
    items_of,
    jax_can_nest,
    nest,
    number,
    programs,
    reachable,
)
from seeding import seeded
from support import MODES, Box, get, using

import compat

pytestmark = pytest.mark.filterwarnings(
    "ignore:Some donated buffers", "ignore:The jitted function .* includes a pmap"
)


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


EDIT_ERRORS = compat.AliasError, compat.ControlFlowError, compat.StructureError


def check(graph, program, nesting, mode, may_refuse):
    roots, twins = build(graph), build(graph)
    known, known_twins = reachable(roots), reachable(twins)
    transformed, eager = nest(nesting, program, False), nest(nesting, program, True)
    refusals = EDIT_ERRORS if may_refuse else compat.AliasError
    for _ in range(2):  # the second call goes through the caches
        before = picture(known, roots)
        is_aliased = mode == "tree" and has_aliases(roots) and set(nesting) != {"twice"}
        try:
            with using(mode):
                got = transformed(*roots, number(0.5))
        except refusals:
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
    drawn = st.lists(st.sampled_from(sorted(transforms)), min_size=1, max_size=3)
    return drawn.filter(jax_can_nest)


modes = st.sampled_from(sorted(MODES))
IN_PLACE = [operation for operation in WRITES if operation != "renew list"]


@seeded
@given(graphs, programs(IN_PLACE), nestings(TRANSFORMS), modes)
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


# The tests above draw these two only now and then.
@pytest.mark.parametrize("outer", ["pmap", "shard_map"])
@pytest.mark.parametrize("mode", MODES)
@settings(seeded, max_examples=max(1, seeded.max_examples // 8))
@given(graphs, st.data())
def test_state_is_kept_on_four_devices(outer, mode, graph, data):
    operations = WRITES + EDITS if mode == "legacy" else IN_PLACE
    inner = st.lists(st.sampled_from(sorted(STRAIGHT.keys() - {"pmap", "shard_map"})), max_size=2)
    program, nesting = data.draw(programs(operations).filter(len)), [*data.draw(inner), outer]
    check(graph, program, nesting, mode, may_refuse=False)
