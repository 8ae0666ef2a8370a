"""However a module is reached, and whatever is edited between two calls, a call is as eager."""

import pytest
from hypothesis import given, settings, strategies as st
from routes import EDITS, HARMLESS, HOPS, ROOTS, Plain, build, source
from safety.crossings import CROSSINGS, KEPT, ONE
from seeding import seeded
from support import MODES, Box, close, using

import compat

pytestmark = pytest.mark.filterwarnings("ignore::compat.CaptureWarning")


def one_of(table):
    return st.sampled_from(sorted(table))


@settings(seeded, max_examples=3 * seeded.max_examples)
@given(
    one_of(ROOTS),
    st.lists(one_of(HOPS), max_size=3),
    st.lists(st.one_of(one_of(EDITS), one_of(HARMLESS), st.integers(0, 3)), min_size=1, max_size=3),
    st.sampled_from(["jit", "jit", "remat", "scan", "cond"]),
    one_of(MODES),
)
def test_a_change_is_seen_and_nothing_else_costs_a_trace(root, hops, edits, transform, mode):
    objects, runs = build(hops, 2.0), []
    names = {"root": objects[0], "argument": Box(), "runs": runs, "__name__": "program"}
    names |= {"compat": compat, "Box": Box, "Plain": Plain, "ONE": ONE}
    with using(mode):
        exec(source(root, hops), names)
        f, argument = names["f"], names["argument"]
        wrapped = CROSSINGS[transform](f)
        close(wrapped(argument, ONE), 2 * ONE)
        for number, edit in enumerate(edits):
            if isinstance(edit, int):  # everything from this depth on is replaced
                depth = min(edit, len(hops))
                objects[depth:] = build(hops[depth:], 10.0 + number)
                if depth:
                    HOPS[hops[depth - 1]].rebind(objects[depth - 1], objects[depth])
                else:
                    names["rebind"](objects[0])
            else:
                (EDITS | HARMLESS)[edit](objects[-1])
            runs.clear()
            close(wrapped(argument, ONE), objects[-1](ONE))
            assert not (runs and edit in HARMLESS and transform in KEPT)
