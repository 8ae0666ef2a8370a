import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import (
    Box,
    Gain,
    Meter,
    Tally,
    Tied,
    X,
    close,
    contents,
    get,
    put,
    refused,
)

import compat


def network():
    return Box(
        layers=compat.List([Gain(1.0), jnp.tanh, Meter(2.0)]),
        heads=compat.data({"b": Gain(3.0), "a": Gain(4.0)}),
        table=jnp.arange(2.0),
        name="net",
    )


PARAMS = [("heads", "a", "w"), ("heads", "b", "w"), ("layers", 0, "w"), ("layers", 2, "w")]
OTHERS = [("layers", 2, "calls"), ("table",)]


def paths(state):
    found = jax.tree_util.tree_leaves_with_path(state, lambda x: hasattr(x, "get_metadata"))
    return [tuple(part.key for part in path) for path, _ in found]


def test_split_gives_a_state_for_each_filter_and_merge_undoes_it(mode):
    model = network()
    graphdef, params, rest = compat.split(model, nnx.Param, ...)
    assert type(params) is nnx.State
    assert (paths(params), paths(rest)) == (PARAMS, OTHERS)
    assert graphdef == compat.graphdef(model)
    assert contents(compat.merge(graphdef, rest, params)) == contents(model)


def test_state_drops_what_no_filter_matches(mode):
    model = network()
    assert paths(compat.state(model)) == sorted(PARAMS + OTHERS)
    assert paths(compat.state(model, nnx.Param)) == PARAMS
    tallies, head = compat.state(model, Tally, nnx.PathContains("a"))
    assert (paths(tallies), paths(head)) == (OTHERS[:1], PARAMS[:1])


def test_the_results_are_flaxs_own(mode):
    model = Box(first=Meter(), rest=compat.List([Gain(5.0)]))
    assert compat.graphdef(model) == compat.split(model)[0]
    assert jax.tree.structure(compat.state(model)) == jax.tree.structure(nnx.state(model))
    assert contents(nnx.merge(*compat.split(model))) == contents(model)
    assert contents(compat.merge(*nnx.split(model))) == contents(model)


def test_split_and_merge_carry_a_model_through_plain_jit(mode):
    @jax.jit
    def step(graphdef, state):
        model = compat.merge(graphdef, state)
        return model.meter(model.table), compat.state(model)

    model = Box(meter=Meter(2.0), table=jnp.asarray(X))
    y, state = step(*compat.split(model))
    compat.update(model, state)
    close(y, 2 * X)
    assert get(model.meter.calls) == 1


@pytest.mark.parametrize("make", [lambda: nnx.Param(jnp.ones(2)), lambda: (Gain(), {"a": Meter()})])
def test_the_root_need_not_be_a_module(mode, make):
    assert contents(compat.merge(*compat.split(make()))) == contents(make())


def test_a_state_can_be_filtered_again():
    assert paths(compat.state(compat.state(network()), nnx.Param)) == PARAMS


def test_flatten_gives_pairs_or_values_and_merge_takes_both(mode):
    model = network()
    graphdef, pairs = compat.flatten(model)
    assert [path for path, _ in pairs] == list(pairs.paths) == sorted(PARAMS + OTHERS)
    _, values = compat.flatten(model, with_paths=False)
    assert contents(values) == [4.0, 3.0, 1.0, 0, 2.0, [0.0, 1.0]]
    assert contents(compat.merge(graphdef, pairs)) == contents(model)
    assert contents(compat.merge(graphdef, values)) == contents(model)


def test_merge_makes_variables_of_arrays_unless_told_not_to():
    graphdef, pure = compat.graphdef(Gain()), {"w": jnp.array(5.0)}
    assert contents(compat.merge(graphdef, pure)) == contents(Gain(5.0))
    assert compat.merge(graphdef, pure, recreate_variables=False).w is pure["w"]


@pytest.mark.parametrize(
    "snapshot",
    [
        lambda model: compat.state(model, copy=True),
        lambda model: compat.split(model, copy=True)[1],
        lambda model: compat.merge(*compat.split(model), copy=True),
        compat.clone,
    ],
)
def test_a_copy_keeps_its_values_and_shares_its_arrays(mode, snapshot):
    model = Box(w=nnx.Param(jnp.ones(2), note="old"), log=Tally([1]))
    best, array = snapshot(model), get(model.w)
    put(model.w, jnp.zeros(2))
    put(model.log, [1, 2])
    compat.set_metadata(model.w, note="new")
    assert get(best.w) is array
    assert (get(best.log), best.w.note) == ([1], "old")


def test_writes_to_a_merged_copy_do_not_reach_the_state(mode):
    graphdef, state = compat.split(Meter())
    compat.merge(graphdef, state, copy=True)(X)
    assert get(state["calls"]) == 0


def test_a_clone_with_its_own_arrays_outlives_donation(mode):
    model = Box(meter=Meter(), rngs=nnx.Rngs(0), table=np.zeros(2))
    before, shallow, deep = contents(model), compat.clone(model), compat.clone(model, arrays=True)
    compat.jit(lambda model: (model.meter(X), model.rngs()), donate_argnums=0)(model)
    assert get(shallow.meter.calls).is_deleted()
    assert not np.shares_memory(deep.table, shallow.table)
    assert contents(deep) == before


def test_a_clone_can_share_the_variables(mode):
    model = network()
    twin = compat.clone(model, variables=False)
    assert twin.layers[0] is not model.layers[0]
    assert twin.layers[0].w is model.layers[0].w


@pytest.mark.skipif("ref" not in nnx.Param(0.0).get_metadata(), reason="no `ref=` in this Flax")
def test_a_copy_of_a_ref_variable_has_its_own_ref():
    model = Box(w=nnx.Param(jnp.ones(2), ref=True))
    best, ref = compat.state(model, copy=True), model.w.get_raw_value()
    ref[...] = jnp.zeros(2)
    close(best["w"][...], np.ones(2))
    compat.update(model, best)
    close(ref[...], np.ones(2))


def test_graph_mode_keeps_ties_and_cycles(graph_mode):
    model = Tied()
    model.a.owner = model
    assert paths(compat.state(model)) == [("a", "w")]
    for twin in (compat.merge(*compat.split(model), copy=True), compat.clone(model, arrays=True)):
        assert twin.a.owner is twin
        assert twin.a.w is twin.b.w is not model.a.w


CALLS = {
    **{
        name: getattr(compat, name)
        for name in "split state clone graphdef flatten view view_info".split()  # noqa: SIM905
    },
    "iter_graph": compat.iter_graph,
    "iter_modules": compat.iter_modules,
    "iter_children": compat.iter_children,
    "merge": lambda model, **flag: compat.merge(*compat.split(model, graph=True), **flag),
    "update": lambda model, **flag: compat.update(model, {"a": {"w": jnp.array(0.0)}}, **flag),
    "pop": lambda model, **flag: compat.pop(model, nnx.Param, **flag),
    "recursive_map": lambda model, **flag: compat.recursive_map(lambda _, x: x, model, **flag),
    "Optimizer": lambda model, **flag: compat.Optimizer(model, optax.sgd(1), wrt=..., **flag),
}


@pytest.mark.parametrize("name", CALLS)
def test_tree_mode_refuses_ties_and_the_keyword_decides(name):
    model, both_paths = Tied(), r"\.a\.w, \w+\.b\.w"
    with refused(model, error=compat.AliasError, match=both_paths):
        CALLS[name](model, graph=False)
    with compat.set_graph_mode(False):
        with refused(model, error=compat.AliasError, match=both_paths):
            CALLS[name](model)
        CALLS[name](model, graph=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: compat.split(m, nnx.Param), r"(?s)Non-exhaustive.*node\.calls"),
        (lambda m: compat.state(m, ..., nnx.Param), "last filters"),
        (lambda m: compat.state(m, 3), "A filter is"),
        (lambda m: compat.merge(compat.graphdef(m), compat.state(m, nnx.Param)), "do not fit"),
        (lambda m: compat.merge(compat.state(m), compat.graphdef(m)), "GraphDef first"),
        (lambda m: compat.merge(compat.graphdef(m)), "needs the states"),
        (lambda m: compat.clone(m, variables=False, arrays=True), "variables=True"),
        (lambda m: compat.state(m, graph="tree"), "True or False"),
    ],
)
def test_bad_input_is_explained(call, message):
    model = Meter()
    with refused(model, match=message):
        call(model)
