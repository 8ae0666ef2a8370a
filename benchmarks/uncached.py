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


def _eager_calls(kind, arrays, transform, plain_filter=...):
    """The function reads one block, so that the transform's own cost shows."""
    model, x = _model(kind, arrays), models.make_input()
    model.eval()
    calls = {}
    if kind == "mlp":
        layers = _as_dicts(compat.state(model, plain_filter))
        np.testing.assert_allclose(_plain_first_layer(layers, x), _first_layer(model, x), 1e-5)
        calls[peers.PLAIN] = functools.partial(transform, jax, {}, _plain_first_layer, layers, x)
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            call = functools.partial(transform, library, flags, _first_layer, model, x)
            calls[f"{label} {mode}"] = call
    return calls


def _vmap(library, flags, function, *args):
    return library.vmap(function, in_axes=(None, 0), **flags)(*args)


def _default_grad(library, flags, function, *args):
    return library.grad(function, **flags)(*args)


def _of_params(name, library, flags, function, model, *args):
    """A gradient of the Params alone, as each library spells it in this mode."""
    if library is compat:
        return getattr(compat, name)(function, wrt=nnx.Param, **flags)(model, *args)
    if flags.get("graph_updates", True):
        return getattr(library, name)(function, **flags)(model, *args)
    graph = flags["graph"]
    graphdef, params, rest = nnx.split(model, nnx.Param, ..., graph=graph)

    def merged(params, rest, *args):
        return function(nnx.merge(graphdef, params, rest), *args)

    return getattr(nnx, name)(merged, **flags)(params, rest, *args)


def vmap(kind, arrays, timer):
    return timer(_eager_calls(kind, arrays, _vmap))


def grad(kind, arrays, timer):
    return timer(_eager_calls(kind, arrays, functools.partial(_of_params, "grad"), nnx.Param))


def default_grad(kind, arrays, timer):
    """Outside legacy mode, both libraries then differentiate the batch statistics too."""
    return timer(_eager_calls(kind, arrays, _default_grad))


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
    def loss_of(model):
        return (model(x) ** 2).mean()

    loss, gradients = _of_params("value_and_grad", library, flags, loss_of, model)
    optimizer.update(model, gradients)
    return loss


def trace(kind, arrays, timer, *, is_new_model=False):
    """A new function each time, without compiling. No plan serves a model with a new setting."""
    x, serial_numbers, calls = models.make_input(), itertools.count(), {}

    def trace_with(library, flags, model, optimizer):
        if is_new_model:
            model.serial_number = next(serial_numbers)
        step = library.jit(lambda *args: _train_step(library, flags, *args), **flags)
        step.trace(model, optimizer, x)

    def trace_plain(*state):
        jax.jit(lambda *args: _plain_train_step(*args)).trace(*state, x)

    if kind == "mlp":
        states = compat.state(models.make_model(kind, arrays), nnx.Param, nnx.BatchStat)
        params, stats = map(_as_dicts, states)
        calls[peers.PLAIN] = functools.partial(trace_plain, params, stats, models.ADAM.init(params))
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            model = _model(kind, arrays)
            # Before Flax 0.11 its optimizer holds the model, and is called in another way.
            is_alike = "model" in inspect.signature(library.Optimizer.update).parameters
            options = {"graph": flags["graph"]} if flags else {}
            optimizer = (library if is_alike else compat).Optimizer(
                model, models.ADAM, wrt=nnx.Param, **options
            )
            call = functools.partial(trace_with, library, flags, model, optimizer)
            calls[f"{label} {mode}"] = call
    return timer(calls)
