"""Work that no cache of JAX's serves: eager `vmap` and `grad`, and tracing a train step.

Each library uses its own transforms and its own optimizer, and every wrapper is made anew.
"""

import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import peers
from flax import nnx

import compat

PLAIN = "jax, dicts"


def _model(kind, arrays):
    model = models.make_model(kind, arrays)
    if compat.pop(model, nnx.RngState):  # without graph updates Flax would differentiate the keys
        model.eval()
    return model


def _as_dicts(state):
    return jax.tree.map(jnp.asarray, state.to_pure_dict())["layers"]


def _plain_block(weights, mean, var, x, is_training):
    """`models.Dense` by hand. Gives the output and the new statistics."""
    linear, norm = weights["linear"], weights["norm"]
    x = x @ linear["kernel"] + linear["bias"]
    kept = {"mean": mean, "var": var}
    if is_training:
        mean = x.mean(0)
        var = jnp.maximum(0.0, (x * x).mean(0) - mean * mean)
        kept = {"mean": 0.99 * kept["mean"] + 0.01 * mean, "var": 0.99 * kept["var"] + 0.01 * var}
    x = (x - mean) * (jax.lax.rsqrt(var + 1e-5) * norm["scale"]) + norm["bias"]
    return jax.nn.relu(x), kept


def _first_layer(model, x):
    return model.layers[0].linear(x).sum()


def _plain_first_layer(layers, x):
    linear = layers[0]["linear"]
    return (x @ linear["kernel"] + linear["bias"]).sum()


def eager(name, options, kind, arrays, timer):
    """The function reads one block, so that the transform's own cost shows."""
    model, x = _model(kind, arrays), models.make_input()
    model.eval()

    def call(library, function, argument, flags):
        return getattr(library, name)(function, **options, **flags)(argument, x)

    calls = {}
    if kind == "mlp":
        layers = _as_dicts(compat.state(model))
        np.testing.assert_allclose(_plain_first_layer(layers, x), _first_layer(model, x), 1e-5)
        calls[PLAIN] = functools.partial(call, jax, _plain_first_layer, layers, {})
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            calls[f"{label} {mode}"] = functools.partial(call, library, _first_layer, model, flags)
    return timer(calls)


def _plain_train_step(params, stats, opt_state, x):
    def loss_of(params):
        y, kept = x, {}
        for at, weights in params.items():
            y, kept[at] = _plain_block(weights, **stats[at]["norm"], x=y, is_training=True)
        return (y**2).mean(), kept

    (loss, kept), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, opt_state = models.ADAM.update(gradients, opt_state, params)
    return loss, optax.apply_updates(params, updates), kept, opt_state


def _train_step(library, flags, model, optimizer, x):
    loss, gradients = library.value_and_grad(lambda m: (m(x) ** 2).mean(), **flags)(model)
    optimizer.update(model, gradients)
    return loss


def first_trace(kind, arrays, timer):
    """Without compiling. The model has a new static value each time, so that no plan serves it."""
    x, serial_numbers, calls = models.make_input(), itertools.count(), {}

    def trace(library, flags, model, optimizer):
        model.serial_number = 0 * next(serial_numbers)
        step = library.jit(lambda *args: _train_step(library, flags, *args), **flags)
        step.trace(model, optimizer, x)

    def trace_plain(*state):
        jax.jit(lambda *args: _plain_train_step(*args)).trace(*state, x)

    if kind == "mlp":
        states = compat.state(models.make_model(kind, arrays), nnx.Param, nnx.BatchStat)
        params, stats = map(_as_dicts, states)
        calls[PLAIN] = functools.partial(trace_plain, params, stats, models.ADAM.init(params))
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            model = _model(kind, arrays)
            # Before Flax 0.11 its optimizer holds the model, and is called in another way.
            is_alike = "model" in inspect.signature(library.Optimizer.update).parameters
            options = {"graph": flags["graph"]} if flags else {}
            optimizer = (library if is_alike else compat).Optimizer(
                model, models.ADAM, wrt=nnx.Param, **options
            )
            calls[f"{label} {mode}"] = functools.partial(trace, library, flags, model, optimizer)
    return timer(calls)
