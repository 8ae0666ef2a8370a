"""A model, its steps and their caller, each in a file of its own."""

import jax.numpy as jnp
import optax
from flax import nnx
from nets import steps
from nets.model import Transformer
from nets.steps import eval_step as evaluate

model = Transformer(4, 2, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.sgd(0.05))
x = jnp.sin(jnp.arange(24.0)).reshape(2, 3, 4)
for _ in range(2):
    model, loss = steps.train_step(model, optimizer, x)
    print(loss, evaluate(model, x))
