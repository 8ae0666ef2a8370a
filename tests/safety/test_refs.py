"""Ref Variables under plain `jax.jit`, against the same calls in eager Python."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from support import Box, close, needs_refs

import compat

pytestmark = needs_refs


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_optimizer_state_is_kept(is_old, adam):
    def train(wrap, **storage):
        model = Box(w=nnx.Param(jnp.ones(2), **storage))
        tx = adam(optax.linear_schedule(0.1, 0.5, 3))
        optimizer = (compat.OldOptimizer if is_old else compat.Optimizer)(model, tx, wrt=nnx.Param)

        def step():
            params = compat.state(model, copy=True)
            grads = jax.tree.map(lambda w: w[...] ** 2, params)
            optimizer.update(*([] if is_old else [model]), grads)

        step = wrap(step)
        for _ in range(3):
            step()
        return [leaf[...] for leaf in jax.tree.leaves(compat.state([model, optimizer]))]

    for got, want in zip(train(jax.jit, ref=True), train(lambda f: f), strict=True):
        close(got, want)


def key_of(rngs):
    return jax.random.key_data(rngs.default.key[...])


def restored(rngs):
    backups = compat.split_rngs(rngs, splits=2, graph=True, graph_updates=True)
    keys = key_of(rngs)
    compat.restore_rngs(backups)
    return keys


def reseeded(rngs):
    key = jax.random.key_data(rngs.default())
    compat.reseed(rngs, default=rngs.default())
    return key


DRAWS = {
    "split": lambda rngs: key_of(compat.split_rngs(rngs, splits=2, graph=False)),
    "fork": lambda rngs: key_of(compat.fork_rngs(rngs, graph=False)),
    "with": lambda rngs: key_of(compat.with_rngs(rngs, split=2)),
    "decorator": compat.split_rngs(splits=2)(key_of),
    "restored": restored,
    "reseeded": reseeded,
}


@pytest.mark.parametrize("name", DRAWS)
def test_streams_advance(name):
    with nnx.var_defaults(ref=True):
        rngs = nnx.Rngs(0)
    plain, draw = nnx.Rngs(0), jax.jit(DRAWS[name])
    for _ in range(3):
        assert draw(rngs).tolist() == DRAWS[name](plain).tolist()
    assert rngs.default.count[...] == plain.default.count[...]


def test_a_failed_call_leaves_the_refs_as_they_were():
    with nnx.var_defaults(ref=True):
        rngs = nnx.Rngs(0)
    ref = rngs.default.count.get_raw_value()
    with pytest.raises(ZeroDivisionError):
        compat.split_rngs(splits=2)(lambda rngs: 1 / 0)(rngs)
    assert rngs.default.count.get_raw_value() is ref and ref[...] == 0
