"""The program of the recordings here."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import compat


class Scale(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.arange(6.0).reshape(2, 3))


@compat.jit
def step(model, batch, key):
    compat.update(model, jax.tree.map(lambda weight: weight * 0.5, compat.state(model)))
    return batch["x"].sum()


model = Scale()
for count in range(2):
    step(model, {"x": np.arange(4) + count}, jax.random.key(1))
