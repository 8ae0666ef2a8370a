"""What a run holds beside its modules. The expected value is always the one that was saved."""

import collections
import copy
import dataclasses
import enum
import random
from pathlib import Path
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support import Box, Gain, Tally, get, refused

import compat
from compat_engine.adapters.flax import raw_value

Pair = collections.namedtuple("Pair", "left right")
Phase = enum.IntEnum("Phase", "WARM COLD")


@pytest.fixture
def carry(tmp_path):
    def carry(saved, target, **options):
        compat.save(tmp_path / "a", saved, overwrite=True)
        compat.restore(tmp_path / "a", target, **options)
        return target

    return carry


ARRAYS = st.builds(
    lambda make, shape, dtype: make(np.full(shape, 1, dtype)),
    st.sampled_from([jnp.asarray, np.asarray, lambda x: x[()]]),
    st.sampled_from([(), (0,), (2,)]),
    st.sampled_from(["f4", "bfloat16", "i1", "?", "c8"]),
)
VALUES = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(),
        st.complex_numbers(),
        st.text(),
        st.binary(),
        ARRAYS,
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.lists(inner, max_size=2).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(st.text("a./ é\\", max_size=3), inner, max_size=3),
        st.dictionaries(st.integers(0, 3), inner, max_size=3),
    ),
    max_leaves=8,
)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_any_data_comes_back_as_it_was(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("data") / "a"
    compat.save(path, {"data": value, "model": Box(held=Tally(value))})
    for blank in (None, value):
        target = {"data": copy.deepcopy(blank), "model": Box(held=Tally(copy.deepcopy(blank)))}
        compat.restore(path, target)
        assert repr(target["data"]) == repr(raw_value(target["model"].held)) == repr(value)


@pytest.mark.parametrize(
    ("saved", "start"),
    [
        ([1.0, 2.0], [9.0]),
        ([1.0], [7.0, 8.0, 9.0]),
        ([], [1.0]),
        (Phase.COLD, Phase.WARM),
        (collections.OrderedDict(b=1, a=2), collections.OrderedDict(a=0, b=0)),
        ({"a": collections.defaultdict(list, b=[1])}, {}),
        ([0.1, 0.2], [jnp.zeros((), "f2")]),
        ((1, 2), ()),
        (None, 1.5),
        (None, [1.5]),
        (1.5, 0),
        (2**70, 0),
        ({"loss": [1.0], "accuracy": []}, {}),
        ({10: 0.5, 20: 0.25}, {0: 1.0}),
        ({(0, 1): 0.5}, {}),
        ([{"step": 1, "loss": jnp.array(0.5)}, {"step": 2, "loss": jnp.array(0.25)}], []),
        ([np.ones(2), np.ones(3)], [np.zeros(2)]),
        ({"a", "b"}, {"c"}),
        (Path("data/part-7"), Path()),
        (jax.random.key(1, impl="rbg"), None),
        (Pair([1, 2], "b"), Pair([], "")),
    ],
)
def test_a_value_takes_the_place_of_another(carry, saved, start):
    got = carry({"x": saved}, {"x": copy.deepcopy(start)})["x"]
    assert got == saved if isinstance(saved, set) else repr(got) == repr(saved)


def test_containers_are_filled_in_place(carry):
    losses, recent, table = [], collections.deque(maxlen=2), collections.defaultdict(list)
    carry([[1.0, 2.0], collections.deque([3], 2), {"a": [4]}], [losses, recent, table])
    assert (losses, list(recent), table, table["b"]) == ([1, 2], [3], {"a": [4], "b": []}, [])


def test_a_long_list_is_not_an_array_for_each_item(carry, tmp_path):
    losses = np.random.default_rng(0).random(20_000).tolist()
    assert carry({"losses": losses}, {"losses": []})["losses"] == losses
    assert sum(file.stat().st_size for file in (tmp_path / "a").rglob("*")) < 25 * len(losses)


@pytest.mark.parametrize(
    ("saved", "start", "message"),
    [
        ([np.ones(2)], [np.ones(2), np.ones(2)], "`x/1` would be lost"),
        ([Pair(1, 2)], [], "`x/0` was renamed, or is of a class that only your code can make"),
        ([1, 2, 3], collections.deque(maxlen=2), "room for only 2"),
        ([Gain(), Gain()], [Gain()], "Not in the target:\n  x/1/w"),
        (Gain(), None, "Not in the target:\n  x/w\nTo keep these, give the target the same"),
        (Phase.COLD, None, "the enum member COLD"),
        ([Phase.COLD], [], "only your code can make"),
        (2**70, jnp.zeros((), int), "out of range for int32"),
        ({"a": 1, "b": "text"}, {"a": 0}, "Not in the target:\n  x/b"),
        ({"a": 1}, {"a": 0, "b": ""}, "Missing from the source:\n  x/b"),
    ],
)
def test_what_cannot_come_back_is_an_error(carry, saved, start, message):
    target = {"x": start, "log": []}
    with refused(target, error=compat.CheckpointError, match=message):
        carry({"x": saved, "log": [1]}, target)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("has_slots", [False, True])
def test_the_fields_of_a_dataclass_come_back(carry, is_frozen, has_slots, mode):
    @dataclasses.dataclass(frozen=is_frozen, slots=has_slots)
    class Run:
        model: Any
        step: int
        order: Any
        inner: Any = None

    saved = Run(Gain(5.0), 3, np.arange(2), Run(None, 4, [1, 2], "text"))
    run = carry(saved, Run(Gain(), 0, np.zeros(2, int), Run(None, 0, [], "")))
    assert (get(run.model.w), run.step, run.order.tolist()) == (5, 3, [0, 1])
    assert run.inner == saved.inner
    with pytest.raises(compat.CheckpointError, match=r"`node\.order` is a range_iterator"):
        carry(Run(Gain(), 0, iter(range(2))), run)


def test_the_static_fields_of_a_pytree_dataclass_come_back(carry):
    @flax.struct.dataclass
    class Run:
        w: Any
        shard: str = flax.struct.field(pytree_node=False)
        apply: Any = flax.struct.field(pytree_node=False, default=abs)

    run = carry(Run(jnp.ones(2), "part-07"), Run(jnp.zeros(2), ""))
    assert (run.w.tolist(), run.shard, run.apply) == ([1, 1], "part-07", abs)
    with pytest.warns(UserWarning, match="keep their values:\n  shard") as caught:
        compat.restore({"w": jnp.ones(2)}, run)
    assert caught[0].filename == __file__


def test_a_static_config_comes_back(carry):
    @dataclasses.dataclass(frozen=True)
    class Config:
        rate: float
        phase: Phase

    @flax.struct.dataclass
    class Run:
        config: Config = flax.struct.field(pytree_node=False)

    assert carry(Run(Config(0.5, Phase.COLD)), Run(Config(0.1, Phase.WARM))).config == Config(
        0.5, Phase.COLD
    )


def test_tied_host_arrays_are_compared_in_full_width(carry):
    shared = Tally(np.zeros(1, "i8"))
    with refused(shared, match="it is tied"):
        carry([Tally(np.array([1])), Tally(np.array([1 + 2**32]))], [shared, shared])


def test_an_array_in_a_partial_comes_back(carry):
    partial = jax.tree_util.Partial
    assert carry({"f": partial(jnp.add, 2)}, {"f": partial(jnp.add, 0)})["f"](1) == 3


@pytest.mark.parametrize(
    "make",
    [
        np.random.default_rng,
        lambda seed: np.random.Generator(np.random.MT19937(seed)),
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        np.random.RandomState,
        random.Random,
    ],
)
def test_a_generator_goes_on_wherever_it_is_held(carry, make):
    saved = {"plain": make(1), "model": Box(rng=make(2)), "new": make(3)}
    saved["plain"].random()
    plain, inner = make(0), make(0)
    target = carry(saved, {"plain": plain, "model": Box(rng=inner), "new": None})
    for got, want in [
        (plain, saved["plain"]),
        (inner, saved["model"].rng),
        (target["new"], saved["new"]),
    ]:
        assert got.random() == want.random()


def test_a_generator_spawns_as_it_would_have(carry):
    (saved := np.random.default_rng(1)).spawn(2)
    got = carry([saved], [np.random.default_rng()])[0]
    assert got.spawn(1)[0].random() == saved.spawn(1)[0].random()


def test_one_list_cannot_take_two_values(carry):
    log = []
    assert carry({"a": [1], "b": [1]}, {"a": log, "b": log}) == {"a": [1], "b": [1]}
    with refused(log, match="it is tied, but a and b differ"):
        carry({"a": [2, 3], "b": [2, 4]}, {"a": log, "b": log})


def test_a_list_grows_under_another_name(carry):
    target = carry({"old": [1, 2]}, {"new": []}, rename=lambda path: path.replace("old", "new"))
    assert target == {"new": [1, 2]}
