"""A trainer whose transforms are methods."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drops = [nnx.Dropout(rate, rngs=rngs) for rate in (0.1, 0.3)]

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.linear(x))
        for drop in self.drops:
            x = jnp.tanh(drop(x))  # twice
        return x

    @nnx.jit
    def score(self, x):
        """Without noise."""
        self.eval()  # stays so
        return self(x).sum()

    @nnx.jit
    def decay(self, factor):
        self.linear.kernel.value *= factor
        return self

    @nnx.jit
    def probe(self, x):
        self.sow(nnx.Intermediate, "size", jnp.abs(self.linear(x)).mean())
        return x.sum()


class Trainer:
    def __init__(self, model):
        self.optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9))

    @staticmethod
    @functools.partial(nnx.jit, static_argnums=2)
    def _step(optimizer, x, power):
        optimizer.model.train()
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** power).mean())(optimizer.model)
        optimizer.update(grads)
        return optimizer, loss

    def fit(self, x):
        self.optimizer, loss = self._step(self.optimizer, x, 2)
        return loss, self.optimizer.model.score(x)


net = Net(nnx.Rngs(0))
trainer = Trainer(net)
x = jnp.sin(jnp.arange(24.0)).reshape(6, 4)
for _ in range(3):
    print(*trainer.fit(x))
    net = net.decay(0.9)
print(net.score(x), net(x).sum())
for scale in (1, 2):
    net.probe(scale * x)
print(*net.size.value)
