"""The training that `faults.py` records and verifies. It runs on every Flax.

python benchmarks/fault_program.py ARCHITECTURE WIDTH OPTIMIZER PRECISION STYLE CHANGE
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import compat

ARCHITECTURE, WIDTH, OPTIMIZER, PRECISION, STYLE, CHANGE = sys.argv[1:]
STEPS, BATCH, SIDE, CLASSES = 30, 32, 8, 10
DTYPE = jnp.dtype(PRECISION)
jax.config.update("jax_threefry_partitionable", True)


def gelu(x):
    return nnx.gelu(x, approximate=CHANGE != "exact GELU")


class Mlp(nnx.Module):
    def __init__(self, width, rngs):
        sizes = (SIDE * SIDE, width, width)
        self.layers = compat.List(nnx.Linear(n, width, dtype=DTYPE, rngs=rngs) for n in sizes)

    def __call__(self, x):
        first, *rest = self.layers
        x = gelu(first(x.reshape(len(x), -1)))
        for layer in rest:
            x = nnx.relu(layer(x))
        return x


class Conv(nnx.Module):
    """Each bias is before a norm, so its gradient is nothing but rounding."""

    def __init__(self, width, rngs):
        options = {"dtype": DTYPE, "rngs": rngs}
        self.convs = compat.List(nnx.Conv(n, width, (3, 3), **options) for n in (1, width))
        self.norms = compat.List(nnx.BatchNorm(width, momentum=0.9, **options) for _ in range(2))

    def __call__(self, x):
        x = gelu(self.norms[0](self.convs[0](x[..., None])))
        x = nnx.max_pool(x, (2, 2), (2, 2))
        return nnx.relu(self.norms[1](self.convs[1](x))).mean((1, 2))


class Attention(nnx.Module):
    def __init__(self, width, rngs):
        options = {"dtype": DTYPE, "rngs": rngs}
        self.embed = nnx.Linear(SIDE, width, **options)
        self.places = nnx.Param(jax.random.normal(rngs.params(), (SIDE, width)))
        self.norms = compat.List(nnx.LayerNorm(width, **options) for _ in range(2))
        self.mix, self.up = (nnx.Linear(width, 3 * width, **options) for _ in range(2))
        self.down = nnx.Linear(3 * width, width, **options)

    def __call__(self, x):
        x = self.embed(x) + self.places[...].astype(DTYPE)
        heads = jnp.split(self.mix(self.norms[0](x)).reshape(*x.shape[:2], 4, -1), 3, -1)
        x += nnx.dot_product_attention(*heads).reshape(x.shape)
        return (x + self.down(gelu(self.up(self.norms[1](x))))).mean(1)


class Recurrent(nnx.Module):
    def __init__(self, width, rngs):
        self.embed = nnx.Linear(SIDE, 2 * width, dtype=DTYPE, rngs=rngs)
        self.recur = nnx.Linear(width, 2 * width, dtype=DTYPE, rngs=rngs)

    def __call__(self, x):
        def advance(state, row):
            gate, new = jnp.split(row + self.recur(state), 2, -1)
            return state + nnx.sigmoid(gate) * (jnp.tanh(new) - state), None

        start = jnp.zeros((len(x), self.recur.in_features), DTYPE)
        return jax.lax.scan(advance, start, gelu(self.embed(x)).swapaxes(0, 1))[0]


class Net(nnx.Module):
    def __init__(self, rngs):
        self.body = globals()[ARCHITECTURE](int(WIDTH), rngs)
        self.head = nnx.Linear(int(WIDTH), CLASSES, dtype=DTYPE, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x)).astype(jnp.float32)


def loss_of(model, x, labels):
    """Cross-entropy, with the logits for the mirrored picture as a second target."""
    if CHANGE == "rows reversed":
        x, labels = x[::-1], labels[::-1]
    target = model(x[:, ::-1])
    if CHANGE != "lost stop_gradient":
        target = jax.lax.stop_gradient(target)
    logits = compat.remat(Net.__call__)(model, x) if CHANGE == "remat" else model(x)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean() + ((logits - target) ** 2).mean(), (logits.argmax(1) == labels).mean()


def rate(count):
    base = {"sgd": 5e-2, "adam": 1e-3, "slow adam": 1e-5}[OPTIMIZER]
    factor = {"rate 1%": 1.01, "rate 5%": 1.05}.get(CHANGE, 1)
    late = {"late rate 5%": 1.05, "late rate halved": 0.5}.get(CHANGE, 1)
    return base * factor * jnp.where(count >= STEPS // 2, late, 1)


def make_optimizer(model):
    decay = 0.0 if CHANGE == "lost decay" else 0.1
    clip = optax.identity() if CHANGE == "lost clip" else optax.clip_by_global_norm(0.25)
    if OPTIMIZER == "sgd":
        rule = optax.chain(optax.add_decayed_weights(decay / 10), optax.sgd(rate, momentum=0.9))
    else:
        rule = optax.adamw(rate, weight_decay=decay)
    return compat.Optimizer(model, optax.chain(clip, rule), wrt=nnx.Param)


gradients = compat.value_and_grad(loss_of, has_aux=True, wrt=nnx.Param)
compiled_gradients = compat.jit(gradients)


def step(model, optimizer, x, labels):
    measures, grads = (compiled_gradients if STYLE == "eager update" else gradients)(
        model, x, labels
    )
    optimizer.update(model, grads)
    return measures


def main():
    model, data = Net(nnx.Rngs(0)), np.random.default_rng(0)
    if CHANGE == "last bits":
        weights = compat.state(model, nnx.Param)
        compat.update(model, jax.tree.map(lambda w: w * (1 + 2.0**-23 * (w > 0)), weights))
    optimizer, patterns = make_optimizer(model), data.normal(size=(CLASSES, SIDE, SIDE))

    def batch(size):
        labels = data.integers(0, CLASSES, size)
        return (patterns[labels] / 2 + data.normal(size=(size, SIDE, SIDE))).astype("f4"), labels

    donated = (0, 1) if STYLE == "donated" else ()
    train = step if STYLE == "eager update" else compat.jit(step, donate_argnums=donated)
    for _ in range(STEPS):
        train(model, optimizer, *batch(BATCH))
    model.eval()
    print(compat.jit(loss_of)(model, *batch(8 * BATCH)))


main()
