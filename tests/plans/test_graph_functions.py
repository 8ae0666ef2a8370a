"""`split`, `state`, `merge` and `update` give what Flax gives, also for a planned structure."""

import gc
import weakref

import jax.numpy as jnp
import pytest
from flax import nnx
from plans.structures import CHANGES, Config, model
from support import Box, Gain, Meter, Tally, Tied, X, close, contents, data, get, put, refused

import compat
from compat._graph import flax_graphs, planned_flatten
from compat_engine.adapters.flax import to_variable
from compat_engine.plan.recent import Recent

OFTEN = range(5)


pytestmark = pytest.mark.usefixtures("no_plans")


@pytest.fixture
def slow_calls(monkeypatch):
    seen, flatten = [], flax_graphs.flatten
    monkeypatch.setattr(flax_graphs, "flatten", lambda node: seen.append(1) or flatten(node))
    return seen


def described(state):
    """Paths, classes, metadata and values."""
    return [
        (path, type(to_variable(leaf)), contents([leaf.get_metadata(), get(leaf)]))
        if hasattr(leaf, "get_metadata")
        else (path, contents(leaf))
        for path, leaf in flax_graphs.pairs_of(state)
    ]


def round_trip(m):
    definition, state = compat.split(m)
    return described(state), described(compat.state(m)), contents(compat.merge(definition, state))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_planning_gives_what_it_gives_without_a_plan(name, monkeypatch):
    def changed(m):
        CHANGES[name](m)
        return round_trip(m)

    with monkeypatch.context() as patch:
        patch.setattr(Recent, "missed", lambda *_: None)
        expected = changed(model())
    m = model()
    for _ in OFTEN:
        round_trip(m)
    assert any(plan.recognise(m) for plan in planned_flatten._recent.plans)
    assert repr(changed(m)) == repr(expected)


def test_repeated_calls_are_planned_and_agree_with_flax(mode, slow_calls):
    def network(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))

    target, definition = network(0), compat.graphdef(network(0))
    for seed in range(8):
        slow_calls.clear()
        source = network(seed)
        params, rest = compat.state(source, nnx.Param, ...)
        assert described(params) == described(nnx.state(source, nnx.Param))
        assert described(rest) == described(nnx.state(source, nnx.BatchStat))
        assert contents(compat.merge(definition, params, rest)) == contents(source)
        compat.update(target, params, rest)
        assert contents(target) == contents(source)
    assert slow_calls == []


def test_merge_makes_new_modules_and_containers_each_time(mode):
    definition, state = compat.split(Box(inner=Gain(), sizes=[1], layers=data([Gain()])))
    copies = [compat.merge(definition, state) for _ in OFTEN]
    copies[-1].inner.w = nnx.Param(7.0)
    copies[-1].layers.append(Gain())
    last = compat.merge(definition, state)
    assert (get(last.inner.w), len(last.layers)) == (2.0, 1)
    assert len({id(copy.inner) for copy in copies}) == len(copies)


def test_merge_shares_variables_with_the_state_only_where_flax_does():
    def write_reaches_state(split, merge):
        definition, state = split(Gain())
        copies = [merge(definition, state) for _ in OFTEN]
        put(copies[-1].w, jnp.array(7.0))
        return float(get(state["w"])), [float(get(copy.w)) for copy in copies]

    expected = write_reaches_state(nnx.split, nnx.merge)
    assert write_reaches_state(compat.split, compat.merge) == expected


def test_sharing_survives_in_graph_mode(graph_mode):
    definition, state = compat.split(Tied())
    for _ in OFTEN:
        copy = compat.merge(definition, state)
        assert copy.a.w is copy.b.w
        assert described(compat.state(copy)) == described(state)


def test_tree_mode_refuses_sharing_that_appears_later():
    m = Box(a=Gain(), b=Gain())
    for _ in OFTEN:
        state = compat.state(m, graph=False)
        compat.update(m, state, graph=False)
    m.b.w = m.a.w
    for _ in OFTEN:
        compat.state(m, graph=True)
        with refused(m, error=compat.AliasError):
            compat.state(m, graph=False)
        with refused(m, error=compat.AliasError):
            compat.update(m, state, graph=False)


def test_graphdef_holds_the_objects_of_its_own_model():
    def config_comes_back(merge, split):
        m = Box(w=nnx.Param(X), config=Config([1]))
        return merge(*split(m)).config is m.config

    for _ in OFTEN:
        assert config_comes_back(compat.merge, compat.split) == config_comes_back(
            nnx.merge, nnx.split
        )


def test_update_that_swaps_two_variables_is_the_same_with_a_plan():
    def swapped():
        m = Box(a=nnx.Param(1.0 * X), b=nnx.Param(2.0 * X))
        state = compat.state(m)
        compat.update(m, nnx.State({"a": state["b"], "b": state["a"]}))
        return contents(m)

    first = swapped()
    assert all(swapped() == first for _ in range(9))


def test_update_takes_metadata_and_refuses_a_misfit_with_a_plan(mode):
    m = Meter()
    for step in range(9):
        compat.update(m, compat.state(Box(calls=Tally(jnp.array(step), note=step))))
        assert (get(m.calls), m.calls.note) == (step, step)
    for step in range(9):
        compat.update(m, {"w": jnp.array(float(step))})
        close(get(m.w), step)
    with refused(m, error=compat.StructureError):
        compat.update(m, {"w": jnp.array(1.0), "other": {"w": X}})


def test_a_static_value_need_not_be_comparable():
    class Incomparable:
        def __eq__(self, other):
            raise RuntimeError("mine")

        __hash__ = object.__hash__

    for _ in range(9):
        m = Box(w=nnx.Param(X), value=Incomparable())
        assert compat.merge(*compat.split(m)).value is m.value


def test_a_static_value_may_refuse_a_hash():
    class Unhashable:
        def __hash__(self):
            raise NotImplementedError

    m = Box(w=nnx.Param(X), value=Unhashable())
    assert all(list(compat.state(m)) == ["w"] for _ in range(9))


def test_a_fault_in_planning_is_not_hidden():
    recent = Recent()
    recent.missed("likeness", lambda: {}["fault"])
    with pytest.raises(KeyError, match="fault"):
        recent.missed("likeness", lambda: {}["fault"])


@pytest.mark.parametrize("has_closure", [False, True])
def test_no_plan_keeps_a_model_alive(has_closure):
    def run():
        m = Meter(jnp.ones(3))
        if has_closure:
            m.hook = lambda: m
        for _ in range(9):
            compat.update(m, compat.state(compat.merge(*compat.split(m))))
        return weakref.ref(m), weakref.ref(get(m.w))

    references = run()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_each_of_many_structures_of_one_size_is_planned_as_soon_as_the_first(slow_calls):
    for number in range(8):
        m = Box(layer=Gain(), name=f"model {number}")
        slow_calls.clear()
        for _ in range(10):
            compat.state(m)
        assert len(slow_calls) == 3  # two calls, and the plan


def test_planning_runs_no_code_of_a_value():
    class Options(dict):
        __getattr__ = dict.__getitem__

    class Hook:
        def __init__(self, trainer):
            self.trainer = weakref.proxy(trainer)

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.hook, model.options = Hook(Options()), nnx.Variable(Options(rate=1))
    for _ in OFTEN:
        compat.update(model, compat.state(model))
        assert compat.merge(*compat.split(model)).hook is model.hook
