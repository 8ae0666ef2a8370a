"""Conversions that change the paths of what is saved. With "resume", it goes on from there."""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import compat


class Block(nnx.Module):
    def __init__(self, rngs):
        self.rngs = rngs
        self.linear = nnx.Linear(8, 8, rngs=self.rngs)
        self.thin = nnx.Dropout(0.25, rngs=self.rngs)

    def __call__(self, x):
        return self.thin(self.linear(x)) + jax.random.normal(self.rngs(), x.shape)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.block = Block(rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.block(x))


@nnx.jit
def step(optimizer, x):
    loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(optimizer.model)
    optimizer.update(grads)
    return loss


optimizer = nnx.Optimizer(Net(nnx.Rngs(0)), optax.adam(0.1))
if "resume" in sys.argv:
    compat.restore("saved", optimizer)
for _ in range(2):
    print(step(optimizer, jnp.ones(8)))
if "save" in sys.argv:
    compat.save("saved", optimizer)
