"""The models of the benchmark. They are narrow, so that overhead shows."""

import functools

import jax.numpy as jnp
import optax
from flax import nnx

import compat

WIDTH, BATCH = 16, 8
ADAM = optax.adam(1e-3)
ARRAYS_PER_LAYER = {"mlp": 14, "transformer": 50}
"""With Adam's two moments for each parameter."""


class Dense(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)

    def __call__(self, x):
        return nnx.relu(self.norm(self.linear(x)))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(rngs()))

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.linear(nnx.gelu(self.up(self.norm2(x)))))


class Stack(nnx.Module):
    def __init__(self, layers):
        self.layers = compat.List(layers)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def depth(kind, arrays):
    return max(1, round(arrays / ARRAYS_PER_LAYER[kind]))


@functools.cache
def _initialised(kind, arrays):
    rngs, layer = nnx.Rngs(0), {"mlp": Dense, "transformer": Block}[kind]
    return Stack([layer(rngs) for _ in range(depth(kind, arrays))])


def make_model(kind, arrays, tied=False):
    model = compat.clone(_initialised(kind, arrays))
    if tied:
        model.layers[1].linear.kernel = model.layers[0].linear.kernel
    return model


def make_optimizer(model):
    return compat.Optimizer(model, ADAM, wrt=nnx.Param)


def make_input():
    return jnp.linspace(-1, 1, BATCH * WIDTH).reshape(BATCH, WIDTH)


def empty_step(model, optimizer, x):
    pass


def inference_step(model, optimizer, x):
    return model(x)


def train_step(model, optimizer, x):
    """The same for every peer, so that they differ only in how the state gets in and out."""
    loss, gradients = compat.value_and_grad(lambda m: (m(x) ** 2).mean(), wrt=nnx.Param)(model)
    optimizer.update(model, gradients)
    return loss
