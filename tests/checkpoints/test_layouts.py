"""The paths of Flax 0.10, written out, are restored into the layers of a later Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import Box, Gain, contents, get, refused

import compat
from compat_engine.adapters import flax as flax_adapter

later_flax = pytest.mark.skipif(
    not flax_adapter.STATE_HOLDS_VARIABLES, reason="the layers of this Flax have the old paths"
)


def stream(seed, count=3):
    return {"key": np.array([0, seed], "u4"), "count": np.uint32(count)}


def old_rngs(seed=1):
    return {"rngs": {"dropout": stream(seed), "params": stream(seed + 100)}}


def draw(seed, count=3):
    return jax.random.fold_in(jax.random.key(seed), count)


def weights(node):
    return jax.tree.map(np.asarray, compat.state(node, nnx.Param).to_pure_dict())


def dropouts(*names):
    rngs = nnx.Rngs(params=0, dropout=0)
    return Box(**{name: nnx.Dropout(0.5, rngs=rngs) for name in names})


def test_absent_biases_and_scales_are_dropped():
    target = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    report = compat.restore({"kernel": np.ones((1, 1), "f4"), "bias": {"value": None}}, target)
    assert (get(target.kernel), report.dropped) == (1, {"bias": "it holds None"})


def old_optimizer(w=5.0):
    return {"model": {"w": w}, "step": np.uint32(9), "opt_state": {0: {"trace": {"w": 0.5}}}}


def new_objects():
    model = Gain()
    return model, compat.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)


def test_an_optimizer_leaves_its_model_out():
    model, optimizer = new_objects()
    report = compat.restore(old_optimizer(), optimizer)
    assert (get(optimizer.step), get(model.w), list(report.dropped)) == (9, 2, ["model"])


def test_a_model_that_was_stored_in_its_optimizer_is_moved():
    model, optimizer = new_objects()
    report = compat.restore({"adam": old_optimizer()}, {"adam": optimizer, "net": model})
    assert (get(model.w), report.renamed) == (5, {"adam/model": "net"})


def test_a_model_is_not_moved_by_guessing():
    model, optimizer = new_objects()
    target = {"adam": optimizer, "net": model, "other": Gain()}
    with refused(target, match="net/w\n  other/w"):
        compat.restore({"adam": old_optimizer()}, target)


def test_an_old_optimizer_keeps_its_model():
    optimizer = compat.OldOptimizer(Gain(), optax.sgd(0.1, 0.9))
    assert compat.restore(old_optimizer(), optimizer).dropped == {}
    assert get(optimizer.model.w) == 5


@later_flax
def test_the_only_layer_that_draws_goes_on_with_the_stream():
    target = dropouts("a")
    assert str(compat.restore({"a": old_rngs()}, target)).splitlines() == [
        "Restored 2 arrays.",
        "Renamed:",
        "  a/rngs/dropout -> a/rngs",
        "Dropped:",
        "  a/rngs/params: the layer no longer keeps this stream",
    ]
    assert target.a.rngs() == draw(1)


@later_flax
def test_each_layer_gets_another_stream_from_a_shared_one():
    def draws(source):
        target = dropouts("a", "b", "c")
        report = compat.restore({"a": source}, target)
        assert report.derived == {f"{name}/rngs": "a/rngs/dropout" for name in "abc"}
        return [tuple(contents(layer.rngs())) for layer in (target.a, target.b, target.c)]

    later = {"rngs": {"dropout": stream(1, count=4)}}
    assert draws(old_rngs()) == draws(old_rngs())
    assert len({*draws(old_rngs()), *draws(old_rngs(2)), *draws(later)}) == 9


@later_flax
def test_layers_that_had_streams_of_their_own_keep_them():
    target = dropouts("a", "b")
    assert not compat.restore({"a": old_rngs(1), "b": old_rngs(2)}, target).derived
    assert (target.a.rngs(), target.b.rngs()) == (draw(1), draw(2))


@later_flax
def test_an_rngs_of_the_model_goes_on_with_the_streams():
    target = dropouts("a")
    target.rngs = nnx.Rngs(params=0, dropout=0)
    report = compat.restore({"a": old_rngs()}, target)
    assert (target.rngs.dropout(), target.rngs.params()) == (draw(1), draw(101))
    assert list(report.derived) == ["a/rngs"]


@later_flax
def test_a_stream_outside_the_subtree_is_found():
    target = nnx.Sequential(dropouts("a").a, Gain())
    report = compat.restore({"a": old_rngs(), "b": {"layers": {1: {"w": 1.0}}}}, target, at="b")
    assert report.derived == {"layers/0/rngs": "a/rngs/dropout"}


@later_flax
def test_a_layer_that_was_added_gets_no_stream():
    target = dropouts("a", "b")
    with refused(target, match="Missing from the source:\n  b/rngs/count\n  b/rngs/key"):
        compat.restore(compat.state(dropouts("a")), target)


@later_flax
def test_stacked_layers_get_a_key_each():
    make = compat.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=key)))
    target = make(jax.random.split(jax.random.key(0), 3))
    compat.restore(old_rngs(), target)
    assert len(set(map(tuple, contents(get(target.rngs.key))))) == 3


@later_flax
def test_attention_and_recurrent_layers():
    def build(seed):
        rngs = nnx.Rngs(seed)
        attention = nnx.MultiHeadAttention(1, 2, dropout_rate=0.1, decode=False, rngs=rngs)
        return Box(attention=attention, rnn=nnx.RNN(nnx.GRUCell(2, 2, rngs=rngs)))

    source, target = weights(build(1)), build(0)
    source["attention"]["rngs"] = {"default": stream(1)}
    source["rnn"]["rngs"] = {"default": stream(2)}
    source["rnn"]["cell"]["rngs"] = {"default": stream(3)}
    assert list(compat.restore(source, target).dropped) == ["rnn/cell/rngs/default"]
    assert contents(weights(target)) == contents(weights(build(1)))
    assert (target.attention.rngs(), target.rnn.rngs()) == (draw(1), draw(2))


@pytest.mark.parametrize("name", ["rngs", "to_nnx__rngs"])
def test_the_bridge_takes_either_name_for_its_streams(name):
    target = nnx.bridge.ToNNX(nn.Dense(1), rngs=nnx.Rngs(params=0)).lazy_init(jnp.ones(1))
    compat.restore({**weights(target), name: {"params": stream(4)}}, target)
    (rngs,) = (x for x in vars(target).values() if isinstance(x, nnx.Rngs))
    assert rngs.params() == draw(4)


def test_an_rngs_that_the_user_removed_is_extra():
    with pytest.raises(compat.CheckpointError, match="Not in the target:\n  rngs/dropout/key"):
        compat.restore({"w": 1.0, **old_rngs()}, Gain())


@later_flax
def test_a_shared_stream_that_was_stored_twice_is_not_handed_on_twice():
    source, target, apart = {"a": old_rngs(), "b": old_rngs()}, dropouts("a", "b"), dropouts(*"ab")
    compat.restore(source, target)
    compat.restore(source, apart.a, at="a")
    compat.restore(source, apart.b, at="b")
    assert target.a.rngs() != target.b.rngs() and apart.a.rngs() != apart.b.rngs()


@later_flax
def test_the_copy_of_a_stream_in_an_optimizer_is_no_sharing():
    source = {"net": old_rngs(), "adam": {"model": old_rngs(), "step": np.uint32(1)}}
    compat.restore(source, target := dropouts("a").a, at="net")
    assert target.rngs() == draw(1)


@later_flax
@pytest.mark.parametrize("added", [lambda: nnx.Rngs(dropout=4), lambda: dropouts("a")])
def test_nothing_is_derived_from_a_checkpoint_of_today(tmp_path, added):
    compat.save(tmp_path / "a", {"rngs": nnx.Rngs(dropout=1)})
    target = {"rngs": nnx.Rngs(dropout=0), "added": added()}
    with refused(target, match="Missing from the source:\n  added/"):
        compat.restore(tmp_path / "a", target)


def test_a_model_that_is_stored_twice_does_not_fill_its_twin():
    model, optimizer = new_objects()
    target = {"adam": optimizer, "net": model, "ema": Gain()}
    with refused(target, match='ema/w\n.*`at="adam/model"`'):
        compat.restore({"adam": old_optimizer(), "net": {"w": 5.0}}, target)
