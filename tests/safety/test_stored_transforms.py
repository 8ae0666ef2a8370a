"""What is trained is also saved and switched by `eval()`, or the training is refused."""

import dataclasses
import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support import Box, Gain, X, close, get, refused

import compat

ROWS = jnp.stack([X, -2 * X])
WRAPPERS = {
    "remat": compat.remat,
    "jit": compat.jit,
    "nested": lambda layer: compat.jit(compat.remat(layer)),
    "split_rngs": lambda layer: compat.split_rngs(splits=2)(compat.remat(layer)),
    "containers": lambda layer: compat.with_jax_containers(compat.remat(layer)),
    "mode": lambda layer: compat.set_graph_mode(True)(compat.remat(layer)),
}


class Net(nnx.Module):
    def __init__(self, wrap):
        self.block = wrap(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))

    def __call__(self, x):
        return self.block(x)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_transformed_layer_is_trained_saved_and_switched_like_a_plain_one(wrapper, mode):
    @compat.jit
    def step(model, optimizer):
        optimizer.update(model, compat.grad(lambda m: m(ROWS)[0].sum(), wrt=nnx.Param)(model))

    def trained_and_restored(wrap):
        model, restored = Net(wrap), Net(wrap)
        step(model, compat.Optimizer(model, optax.adam(0.1), wrt=nnx.Param))
        compat.update(restored, nnx.state(model))
        restored = compat.merge(*compat.split(restored))
        restored.eval()
        return restored(ROWS)

    close(trained_and_restored(WRAPPERS[wrapper]), trained_and_restored(lambda layer: layer))


def test_it_survives_a_checkpoint_and_a_pickle(tmp_path):
    model, restored = Box(block=compat.remat(Gain(5.0))), Box(block=compat.remat(Gain(1.0)))
    compat.save(tmp_path / "saved", model)
    compat.restore(tmp_path / "saved", restored)
    close(restored.block(X), 5 * X)
    close(pickle.loads(cloudpickle.dumps(model)).block(X), 5 * X)


@dataclasses.dataclass
class Holder:
    layer: Gain

    def __call__(self, x):
        return self.layer(x)


HIDING = {
    "method": lambda layer: layer.__call__,
    "partial": functools.partial,
    "dataclass": Holder,
    "transformed method": lambda layer: compat.remat(layer.__call__),
    "jit_partial": lambda layer: compat.jit_partial(Gain.__call__, layer),
}


@pytest.mark.parametrize("hide", HIDING)
def test_a_layer_that_flax_cannot_see_is_not_trained(hide, mode):
    model = Box(block=HIDING[hide](Gain(3.0)), head=Gain(2.0))

    def loss(m):
        return m.head(m.block(1.0))

    with refused(model, error=compat.StructureError, match=r"never saved.*`m\.block`"):
        compat.grad(loss, wrt=nnx.Param)(model)
    with refused(model, error=compat.StructureError, match="never saved"):
        compat.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    frozen = compat.grad(loss, wrt=nnx.PathContains("head"))(model)
    assert list(frozen) == ["head"] and get(frozen["head"]["w"]) == 3


def beside(name):
    layer = Gain(3.0)
    return Box(layer=layer, head=Gain(2.0), **{name: compat.jit(layer)})


FILTERED = {
    "grad": lambda m, test: compat.grad(lambda m: m.head(m.layer(1.0)), wrt=test)(m),
    "Optimizer": lambda m, test: compat.Optimizer(m, optax.trace(0.5), wrt=test).opt_state.trace,
    "state": compat.state,
    "split": lambda m, test: compat.split(m, test, ...)[1],
}


@pytest.mark.parametrize("use", FILTERED)
def test_a_filter_never_misses_a_layer_that_its_transform_renames(use, graph_mode):
    select, by_path = FILTERED[use], nnx.PathContains("layer")
    assert list(select(beside("later"), nnx.Param)) == [
        "head",
        "layer" if use == "Optimizer" else "later",
    ]
    assert list(select(beside("layer_jit"), by_path)) == ["layer"]
    with refused(error=compat.StructureError, match=r"layer\.w` is listed as `\w+\.fast\.args"):
        select(beside("fast"), by_path)


def test_nor_does_a_prefix(graph_mode):
    with refused(error=compat.StructureError, match="sorts after"):
        compat.prefix(beside("fast"), {nnx.PathContains("layer"): 0, ...: None})


def freeze_layer(params):
    return jax.tree_util.tree_map_with_path(lambda path, _: "layer" in str(path), params)


FROZEN_BY_PATH = optax.multi_transform({True: optax.scale(0), False: optax.sgd(0.01)}, freeze_layer)


@pytest.mark.parametrize("tx", [optax.adam(0.1), FROZEN_BY_PATH], ids=["adam", "labels"])
@pytest.mark.parametrize("names", [([], ["fast"]), (["fast"], ["a"]), (["fast"], [])], ids=str)
def test_a_transform_beside_a_layer_does_not_disturb_the_optimizer(tx, names, graph_mode):
    @compat.jit
    def step(model, optimizer):
        grads = compat.grad(lambda m: m.head(m.layer(1.0)) ** 2, wrt=nnx.Param)(model)
        optimizer.update(model, grads)

    def trained(first, then):
        layer, head = Gain(3.0), Gain(2.0)
        models = [
            Box(layer=layer, head=head, **dict.fromkeys(stored, compat.jit(layer)))
            for stored in (first, then)
        ]
        optimizer = compat.Optimizer(models[0], tx, wrt=nnx.Param)
        for model in models:
            step(model, optimizer)
        return get(layer.w), get(head.w)

    close(trained(*names), trained([], []))
