"""Calls by keyword, a masked optimizer, and one that is split whole."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

X = jnp.cos(jnp.arange(12.0)).reshape(4, 3)


def loss_of(model, batch):
    return (model(batch) ** 2).mean()


@nnx.jit
def step(
    optimizer: nnx.Optimizer,  # holds the model
    batch: jax.Array,
    scale: float = 1.0,
) -> tuple[nnx.Optimizer, jax.Array]:
    loss, grads = nnx.value_and_grad(loss_of)(optimizer.model, scale * batch)
    optimizer.update(grads=grads)
    return optimizer, loss


def with_mask():
    model = nnx.Linear(3, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    mask = jax.tree.map(lambda weight: weight.ndim > 1, nnx.state(model, nnx.Param))
    optimizer = nnx.Optimizer(model=model, tx=optax.adamw(0.1, weight_decay=0.5, mask=mask))
    for _ in range(2):
        optimizer, loss = step(optimizer=optimizer, batch=X)
        print(loss)
    _, loss = step(
        optimizer,
        scale=2.0,
        batch=X,
    )
    print(loss, model.bias.value)


@jax.jit
def pure_step(graphdef, state, batch):
    optimizer = nnx.merge(graphdef, state)
    loss, grads = nnx.value_and_grad(loss_of)(optimizer.model, batch)
    optimizer.update(grads)
    return nnx.state(optimizer), loss


def split_whole():
    optimizer = nnx.Optimizer(nnx.Linear(3, 2, rngs=nnx.Rngs(1)), optax.sgd(0.1, momentum=0.9))
    graphdef, state = nnx.split(optimizer)
    for _ in range(3):
        state, loss = pure_step(graphdef, state, batch=X)
        print(loss)
    nnx.update(optimizer, state)
    print(optimizer.model.bias.value, optimizer.step.value)


@nnx.jit(static_argnames="length")
def start(attention, *, token, length):
    attention.init_cache((1, length, 4))
    return attention(token).sum()


def decoding():
    layer = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(2))
    for length in (2, 3):
        print(start(layer, token=jnp.ones((1, 1, 4)), length=length), layer.cache_index.value)


with_mask()
split_whole()
decoding()
