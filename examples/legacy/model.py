"""A small language model and its variants, written for Flax 0.10."""

import jax
import jax.numpy as jnp
from flax import nnx

VOCABULARY, WIDTH = 11, 8


class Count(nnx.Variable):
    pass


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.norm(self.linear(x)))


class LanguageModel(nnx.Module):
    def __init__(self, rngs, depth=2):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = []
        for _ in range(depth):
            self.blocks.append(Block(rngs))
        self.heads = {"next": nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)}

    def encode(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return x

    def __call__(self, tokens):
        return self.heads["next"](self.encode(tokens))


class TiedModel(nnx.Module):
    """Reads its output through the input embedding."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.unembed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.unembed.embedding = self.embed.embedding

    def __call__(self, tokens):
        return self.unembed.attend(self.embed(tokens))


class NoisyModel(nnx.Module):
    def __init__(self, rngs):
        self.before = nnx.Dropout(0.25, rngs=rngs)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.after = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, tokens):
        return self.after(jnp.tanh(self.before(self.embed(tokens))))


class Adapter(nnx.Module):
    def __init__(self, host):
        self.scale = nnx.Param(jnp.full(WIDTH, 0.5))
        self.host = host

    def __call__(self, tokens):
        return self.scale.value * self.host.embed(tokens)


class AdaptedModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.adapter = Adapter(self)


class Sampler(nnx.Module):
    def __init__(self, rngs):
        self.spread = nnx.Param(jnp.array(0.1))
        self.rngs = rngs

    def __call__(self, x):
        return x + self.spread.value * jax.random.normal(self.rngs.noise(), x.shape)


class Decay(nnx.Module):
    def __init__(self):
        self.rate = nnx.Param(jnp.array(0.9))

    def __call__(self, total, x):
        return self.rate.value * total + x


class Totals(nnx.Object):
    def __init__(self):
        self.tokens = Count(jnp.array(0))
