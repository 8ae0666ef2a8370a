"""Trains and probes a small language model, in the style of Flax 0.10.

Between them the experiments show every finding of `compat audit`. Name some to run only those.
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from model import (
    VOCABULARY,
    WIDTH,
    AdaptedModel,
    Decay,
    LanguageModel,
    NoisyModel,
    Sampler,
    TiedModel,
    Totals,
)

jax.config.update("jax_threefry_partitionable", True)  # the same random numbers on every JAX

TOKENS = jnp.arange(12) * 3 % VOCABULARY


def loss_of(model, tokens):
    logits = model(tokens[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


@nnx.jit
def train_step(model, optimizer, tokens):
    loss, grads = nnx.value_and_grad(loss_of)(model, tokens)
    optimizer.update(grads)
    return loss


@nnx.jit
def count_tokens(totals, tokens):
    totals.tokens.value += tokens.size


def training():
    model, totals = LanguageModel(nnx.Rngs(0)), Totals()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9))
    initial = nnx.state(model, nnx.Param)
    losses = []
    for _ in range(5):
        losses.append(train_step(model, optimizer, TOKENS))
        count_tokens(totals, TOKENS)
    nnx.update(model, initial)
    return [*losses, train_step(model, optimizer, TOKENS), totals.tokens.value]


@nnx.jit
def tied_loss(model, tokens):
    return loss_of(model, tokens)


def tying():
    return [tied_loss(TiedModel(nnx.Rngs(1)), TOKENS)]


@nnx.jit
def noisy_features(model, tokens):
    return model(tokens).sum()


def dropout():
    model = NoisyModel(nnx.Rngs(2))
    return [noisy_features(model, TOKENS) for _ in range(2)]


@nnx.jit
def agreement(student, teacher, tokens):
    return (student.embed(tokens) * teacher.embed(tokens)).mean()


def self_distillation():
    model = LanguageModel(nnx.Rngs(0))
    return [agreement(model, model, TOKENS)]


@nnx.jit
def adapted_features(model, tokens):
    return model.adapter(tokens).sum()


def adaptation():
    return [adapted_features(AdaptedModel(nnx.Rngs(3)), TOKENS)]


@nnx.jit
def shrink(model):
    model.embed.embedding.value *= 0.5
    return model


def shrinking():
    return [shrink(LanguageModel(nnx.Rngs(0))).embed(TOKENS).sum()]


@nnx.jit
def record_features(model, tokens):
    model.sow(nnx.Intermediate, "features", model.encode(tokens))


def probing():
    model = LanguageModel(nnx.Rngs(0))
    record_features(model, TOKENS)
    return [model.features.value[0].std()]


@nnx.jit
def eval_step(model, tokens):
    model.eval()
    return loss_of(model, tokens)


def evaluation():
    return [eval_step(LanguageModel(nnx.Rngs(0)), TOKENS)]


@nnx.jit
def start_decoding(attention, x):
    attention.init_cache((1, 4, WIDTH))
    return attention(x).sum()


def decoding():
    attention = nnx.MultiHeadAttention(2, WIDTH, decode=True, rngs=nnx.Rngs(4))
    return [start_decoding(attention, jnp.ones((1, 1, WIDTH))), attention.cache_index.value]


@nnx.jit
def reset_embedding(model, rngs):
    model.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)


def resetting():
    model = LanguageModel(nnx.Rngs(0))
    reset_embedding(model, nnx.Rngs(5))
    return [model.embed(TOKENS).sum()]


@nnx.vmap(in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}), None))
def draw(sampler, x):
    return sampler(x)


def sampling():
    sampler = Sampler(nnx.Rngs(noise=6))
    backups = nnx.split_rngs(sampler, splits=3)
    samples = draw(sampler, jnp.zeros(()))
    nnx.restore_rngs(backups)
    return [*samples, sampler(jnp.zeros(()))]


@nnx.custom_vjp
def clip_gradient(x):
    return x


def clip_backward(_, gradients):
    _input_updates, output = gradients
    return (jnp.clip(output, -1.0, 1.0),)


clip_gradient.defvjp(lambda x: (x, None), clip_backward)


def clipping():
    return [jax.grad(lambda x: 5.0 * clip_gradient(x))(2.0)]


@nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=nnx.Carry)
def smooth(decay, total, x):
    return decay(total, x)


def smoothing():
    return [smooth(Decay(), jnp.zeros(()), jnp.arange(4.0))]


@nnx.jit
def brightness(scene):
    scene["pixels"] = scene["pixels"] / 255
    return scene["gain"] * scene["pixels"].mean()


def rescaling():
    scene = {"gain": nnx.Param(jnp.array(2.0)), "pixels": jnp.full(4, 51.0)}
    return [brightness(scene) for _ in range(2)]


def export():
    """Runs only when it is named, so the audit of a plain run says nothing about it."""
    shapes = nnx.eval_shape(lambda: TiedModel(nnx.Rngs(0)))
    return shapes.embed.embedding.value.shape


EXPERIMENTS = [
    training,
    tying,
    dropout,
    self_distillation,
    adaptation,
    shrinking,
    probing,
    evaluation,
    decoding,
    resetting,
    sampling,
    clipping,
    smoothing,
    rescaling,
]

if __name__ == "__main__":
    for experiment in [globals()[name] for name in sys.argv[1:]] or EXPERIMENTS:
        print(experiment.__name__, *(f"{float(number):.6f}" for number in experiment()))
