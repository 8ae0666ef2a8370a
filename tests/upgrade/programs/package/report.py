"""Another script, which the run of `main.py` does not load."""

import jax.numpy as jnp
import optax
from flax import nnx
from nets.model import Transformer
from nets.steps import eval_step

model = Transformer(4, 1, rngs=nnx.Rngs(1))
model.train()
x = jnp.ones((1, 2, 4))
print(model(x).sum(), eval_step(model, x), optax.l2_loss(model(x)).sum())
