"""Train one transformer in graph mode and in tree mode, then see what the modes allow."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import compat

VOCABULARY, LENGTH, WIDTH, LAYERS, STEPS = 16, 12, 32, 2, 60


class Block(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.norm1 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(rngs()))

    def __call__(self, x):
        x = x + self.attention(self.norm1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm2(x)))))


class Transformer(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = compat.vmap(Block)(jax.random.split(rngs(), LAYERS))
        self.head = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)

    def __call__(self, tokens):
        @compat.scan(in_axes=(0, compat.Carry), out_axes=compat.Carry)
        def layers(block, x):
            return block(x)

        return self.head.attend(layers(self.blocks, self.embed(tokens)))


def make_batch(step):
    """Sequences that count upwards with a stride of 1, 2 or 3."""
    random = np.random.default_rng(step)
    start, stride = random.integers(VOCABULARY, size=(32, 1)), random.integers(1, 4, size=(32, 1))
    return (start + stride * np.arange(LENGTH + 1)) % VOCABULARY


@compat.jit
def train_step(model, optimizer, tokens):
    def loss_of(model):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = compat.value_and_grad(loss_of, wrt=nnx.Param)(model)
    optimizer.update(model, gradients)
    return loss


def train(model):
    # compat.Optimizer is nnx.Optimizer, with this signature on Flax 0.10 too.
    optimizer = compat.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    return [float(train_step(model, optimizer, make_batch(step))) for step in range(STEPS)]


def compare_modes():
    losses = {}
    for name, graph in (("graph", True), ("tree", False)):
        with compat.set_graph_mode(graph):
            losses[name] = train(Transformer(0))
        print(f"{name:>5} mode: loss {losses[name][0]:.4f} -> {losses[name][-1]:.4f}")
    np.testing.assert_allclose(losses["graph"], losses["tree"], rtol=1e-5)
    print(f"The losses agree at all {STEPS} steps.\n")


def tie_weights():
    model = Transformer(0)
    model.head.embedding = model.embed.embedding
    with compat.set_graph_mode(True):
        losses = train(model)
    still_tied = model.head.embedding is model.embed.embedding
    print(f"Tied weights in graph mode: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {still_tied=}")
    try:
        with compat.set_graph_mode(False):
            compat.jit(model)(make_batch(0))
    except compat.AliasError as error:
        print(f"Tied weights in tree mode are refused:\n{error}\n")


def run_ensemble():
    """Four members with their own weights, and one normalisation that they share."""

    class Member(nnx.Module):
        def __init__(self, key):
            self.linear = nnx.Linear(3, 1, rngs=nnx.Rngs(key))
            self.mean = nnx.BatchStat(jnp.full(3, 0.5))

        def __call__(self, x):
            return self.linear(x - self.mean[...])

    keys = jax.random.split(jax.random.key(0), 4)
    axes = compat.prefix(compat.eval_shape(Member, keys[0]), {nnx.Param: 0, nnx.BatchStat: None})
    ensemble = compat.vmap(Member, out_axes=axes)(keys)
    votes = compat.vmap(Member.__call__, in_axes=(axes, None))(ensemble, jnp.ones(3))
    print(f"Ensemble: kernel {ensemble.linear.kernel.shape}, mean {ensemble.mean.shape}")
    print("Votes:", votes[:, 0])


if __name__ == "__main__":
    compare_modes()
    tie_weights()
    run_ensemble()
