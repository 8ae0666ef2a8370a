import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tally, contents, get, put, refused

import compat

ONE = jnp.array(1.0)


def network(w):
    return Box(layers=compat.List([Gain(w)]), table=jnp.full(2, w), tag=Tally(w, unit=f"{w}m"))


def test_update_writes_into_the_same_variables(mode):
    model, source = network(1.0), network(2.0)
    variable = model.layers[0].w
    compat.update(model, *compat.state(source, nnx.Param, ...))
    assert contents(model) == contents(source)
    assert model.layers[0].w is variable


@pytest.mark.parametrize("position", [0, "0"])
def test_update_takes_part_of_the_state_as_plain_arrays(position):
    model = network(3.0)
    compat.update(model, {"layers": {position: {"w": 2 * ONE}}}, {"layers": {0: {}}})
    assert (get(model.layers[0].w), get(model.tag)) == (2.0, 3.0)


def test_the_last_state_wins():
    model = Gain()
    compat.update(model, compat.state(Gain(5.0)), compat.state(Gain(7.0)))
    assert get(model.w) == 7.0


def test_update_takes_a_single_variable():
    variable = nnx.Param(ONE)
    compat.update(variable, *compat.split(nnx.Param(2 * ONE), nnx.Param, ...)[1:])
    assert get(variable) == 2.0


@pytest.mark.parametrize("attributes", [{}, {"w": None}])
def test_update_adds_a_copy_of_a_new_variable(mode, attributes):
    model, source = Box(**attributes), Gain(5.0)
    compat.update(model, compat.state(source))
    put(source.w, ONE)
    assert type(model.w) is nnx.Param
    assert get(compat.state(model)["w"]) == 5.0


@pytest.mark.parametrize(
    ("misfit", "message"),
    [
        ({"absent": {"w": ONE}}, r"node\.absent"),
        ({"layers": ONE}, "Expected a subgraph"),
        ({"layers": {4: ONE}}, r"node\.layers\[4\]"),
        ({"pair": {0: ONE}}, "on a tuple"),
        ({"w": {"value": ONE}}, "holds an array"),
    ],
)
def test_a_state_that_does_not_fit_writes_nothing(misfit, message):
    model = Box(a=Gain(), w=nnx.Param(ONE), layers=compat.List(), pair=compat.data((2 * ONE,)))
    with refused(model, error=compat.StructureError, match=message):
        compat.update(model, {"a": {"w": ONE}, **misfit})


@pytest.mark.parametrize(
    "write", [lambda m, x: compat.update(m, {"w": x}), lambda m, x: compat.pop(m, Tally)]
)
def test_a_captured_module_is_not_written(write):
    model = Meter()
    with refused(model, error=compat.CapturedWriteError):
        jax.jit(lambda x: write(model, x))(ONE)


def test_pop_removes_what_matches_and_update_puts_it_back(mode):
    model = Box(inner=Meter(), named=compat.Dict(extra=Tally(ONE)))
    model.inner.sow(nnx.Intermediate, "seen", ONE)
    before = contents(model)
    seen, tallies = compat.pop(model, nnx.Intermediate, Tally)
    assert get(seen["inner"]["seen"]) == (1.0,)
    assert (list(tallies), list(model.named)) == (["inner", "named"], [])
    assert compat.flatten(model)[1].paths == (("inner", "w"),)
    compat.update(model, seen, tallies)
    assert contents(model) == before


def test_popping_lets_a_function_sow_in_every_mode(mode):
    @compat.jit
    def probe(model, x):
        model.sow(nnx.Intermediate, "y", model(x))
        return compat.pop(model, nnx.Intermediate)

    model = Gain(3.0)
    assert get(probe(model, ONE)["y"]) == (3.0,)
    assert not hasattr(model, "y")


@pytest.mark.parametrize("container", [compat.List, lambda items: compat.data(tuple(items))])
def test_pop_leaves_no_hole_in_a_sequence(container):
    model = Box(a=Tally(ONE), items=container([Tally(ONE)]))
    with refused(model, error=compat.StructureError, match=r"Cannot pop `node\.items"):
        compat.pop(model, Tally)


def test_pop_needs_a_filter():
    with refused(match="at least one filter"):
        compat.pop(Gain())


@pytest.mark.parametrize("cls", [compat.List, *filter(None, [getattr(nnx, "List", None)])])
def test_update_extends_a_list_but_leaves_no_gap(cls):
    model = Box(items=cls([nnx.Param(ONE)]))
    compat.update(model, {"items": {"2": nnx.Param(3 * ONE), "1": nnx.Param(2 * ONE)}})
    assert [get(item) for item in model.items] == [1, 2, 3]
    with refused(model, error=compat.StructureError, match="Cannot set key 4"):
        compat.update(model, {"items": {0: 5 * ONE, 4: nnx.Param(ONE)}})
