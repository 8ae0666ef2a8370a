"""The same models in Equinox, with the same arrays apart from the dropout streams."""

import equinox as eqx
import jax
import jax.numpy as jnp
from models import ADAM, WIDTH, depth


class Dense(eqx.Module):
    linear: eqx.nn.Linear
    scale: jax.Array
    bias: jax.Array

    def __init__(self, key):
        self.linear = eqx.nn.Linear(WIDTH, WIDTH, key=key)
        self.scale, self.bias = jnp.ones(WIDTH), jnp.zeros(WIDTH)

    def initial_state(self):
        return jnp.zeros(WIDTH), jnp.ones(WIDTH)

    def __call__(self, x, state, training):
        x = jax.vmap(self.linear)(x)
        mean, variance = (x.mean(0), x.var(0)) if training else state
        state = 0.99 * state[0] + 0.01 * mean, 0.99 * state[1] + 0.01 * variance
        x = (x - mean) * jax.lax.rsqrt(variance + 1e-5) * self.scale + self.bias
        return jax.nn.relu(x), state


class Block(eqx.Module):
    norm1: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    norm2: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
        self.norm1, self.norm2 = eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, **biases, key=key)
        self.up, self.down = (eqx.nn.Linear(WIDTH, WIDTH, key=k) for k in jax.random.split(key))

    def initial_state(self):
        return jax.random.key(0), jnp.uint32(0)

    def __call__(self, x, state, training):
        normed = jax.vmap(self.norm1)(x)
        x = x + self.attention(normed, normed, normed)
        hidden = jax.vmap(lambda row: self.down(jax.nn.gelu(self.up(self.norm2(row)))))(x)
        hidden = eqx.nn.Dropout(0.1)(hidden, key=jax.random.fold_in(*state), inference=not training)
        return x + hidden, (state[0], state[1] + 1)


def make_state(kind, arrays):
    layer = {"mlp": Dense, "transformer": Block}[kind]
    layers = [layer(key) for key in jax.random.split(jax.random.key(0), depth(kind, arrays))]
    states = [layer.initial_state() for layer in layers]
    return layers, states, ADAM.init(eqx.filter(layers, eqx.is_array))


def _forward(layers, states, x, training):
    updated = []
    for layer, state in zip(layers, states, strict=True):
        x, state = layer(x, state, training)
        updated.append(state)
    return x, updated


def empty_step(x, state):
    return None, None


def inference_step(x, state):
    return _forward(*state[:2], x, training=False)[0], None


def train_step(x, state):
    layers, states, moments = state

    def loss_of(layers):
        y, updated = _forward(layers, states, x, training=True)
        return (y**2).mean(), updated

    (loss, states), gradients = eqx.filter_value_and_grad(loss_of, has_aux=True)(layers)
    updates, moments = ADAM.update(gradients, moments)
    return loss, (eqx.apply_updates(layers, updates), states, moments)
