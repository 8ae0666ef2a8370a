"""What the samples in this folder hold. Each is from the release that brought its classes."""

import dataclasses
import enum
import random
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from support import Box, Gain, Tied

import compat


# Optax's own transformations are closures, which `pickle` cannot store.
def start_momentum(params):
    return jax.tree.map(jnp.zeros_like, params)


def apply_momentum(gradients, trace, params):
    trace = jax.tree.map(lambda g, t: g + t / 2, gradients, trace)
    return jax.tree.map(jnp.negative, trace), trace


def step(model, optimizer):
    grads = compat.grad(lambda layers: layers[0](layers[1](1.0)), wrt=nnx.Param)(model)
    optimizer.update(model, grads)


def stored_objects():
    model = compat.List([Gain(2.0), Gain(3.0)])
    tx = optax.GradientTransformation(start_momentum, apply_momentum)
    optimizer = compat.Optimizer(model, tx, wrt=nnx.Param)
    step(model, optimizer)
    named, numbered = compat.Dict(z=Gain(4.0), a=model[0]), compat.Dict({1: Gain(5.0), 0: "text"})
    return model, optimizer, named, numbered


def shim_step(optimizer, dropout):
    grads = compat.grad(lambda gain: gain(1.0) ** 2, wrt=nnx.Param)(optimizer.model)
    optimizer.update(grads)
    return dropout(jnp.ones(16), rngs=nnx.Rngs(0))


def stored_shims():
    tx = optax.GradientTransformation(start_momentum, apply_momentum)
    # Without streams, since a key that one JAX pickles does not load on all others.
    shims = compat.OldOptimizer(Gain(2.0), tx), compat.with_old_rngs(nnx.Dropout)(0.5)
    shim_step(*shims)
    return shims


@dataclasses.dataclass
class Run:
    model: nnx.Module
    step: int


def stored_run(seed):
    """What `checkpoint-1.zip` holds for the seed 5."""
    model = Box(tied=Tied(float(seed)), block=compat.remat(Gain(-1.0 * seed)), rngs=nnx.Rngs(seed))
    return {"run": Run(model, seed), "epoch": seed, "best": [seed / 2, seed > 1], "none": None}


def stored_plain_values():
    """What `checkpoint-2.zip` holds beside that."""
    return [
        *("text", b"\xff", None, 2**70, float("inf"), 1j, {3}, frozenset({4}), Path("a")),
        *((1,), {2: [3]}, OrderedDict(z=1), defaultdict(list, a=[1]), deque([1], 2)),
        *(jnp.array(0.5), np.float16(2), np.array(3), jnp.ones(2, "bfloat16"), np.zeros(0)),
        [jnp.array(0.25), np.float32(1)],
    ]


Phase = enum.Enum("Phase", "WARM COLD")


def stored_generators():
    return [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
