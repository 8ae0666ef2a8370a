"""What is measured. Each workload gives one number for each peer."""

import functools
import itertools

import jax.numpy as jnp
import models
import peers
from flax import nnx
from measuring import interleaved, peak_bytes

import compat


def _objects(kind, arrays, tied=False):
    model = models.make_model(kind, arrays, tied)
    return model, models.make_optimizer(model)


def _step(step, kind, arrays, rounds, **options):
    objects = _objects(kind, arrays, options.get("tied", False))
    if step is models.inference_step:
        objects[0].eval()
    like = None if options.get("tied") else (kind, arrays)
    return interleaved(
        peers.calls(step, objects, models.make_input(), like=like, **options), rounds
    )


def _in_turn(variants, rounds):
    """An empty step that is given other objects with each call."""
    x = models.make_input()

    def rotating(function):
        following = itertools.cycle(variants)
        return lambda: function(*next(following), x)

    calls = {peers.FLOOR: peers.calls(models.empty_step, variants[0], x)[peers.FLOOR]}
    calls |= {name: rotating(jit(models.empty_step)) for name, jit in peers.jits().items()}
    return interleaved(calls, rounds)


def rebuilt(kind, arrays, rounds):
    """Rebuilding is not timed: each call gets one of three copies that were made ahead."""
    objects = _objects(kind, arrays)
    return _in_turn([compat.clone(objects) for _ in range(3)], rounds)


def train_and_eval(kind, arrays, rounds):
    objects = _objects(kind, arrays)
    training, evaluating = compat.clone(objects), compat.clone(objects)
    training[0].train()
    evaluating[0].eval()
    return _in_turn([training, evaluating], rounds)


def _first_calls(kind, arrays):
    objects, x = _objects(kind, arrays), models.make_input()

    def first_call(jit):
        return jit(lambda model, optimizer, x: None)(*objects, x)

    return {name: functools.partial(first_call, jit) for name, jit in peers.jits().items()}


def first_call(kind, arrays, rounds):
    """A new function each time: planning, tracing and compiling an empty step."""
    return interleaved(_first_calls(kind, arrays), min(rounds, 5))


def first_call_memory(kind, arrays, rounds):
    return {name: peak_bytes(call) for name, call in _first_calls(kind, arrays).items()}


def call_memory(kind, arrays, rounds):
    calls = peers.calls(models.empty_step, _objects(kind, arrays), models.make_input())
    for call in calls.values():
        call()
    return {name: peak_bytes(call) for name, call in calls.items()}


def _unjitted(name, function, options, kind, arrays, rounds):
    """The function uses one layer, so that the transform's own cost shows."""
    model = models.make_model(kind, arrays)
    model.eval()
    if name == "grad":  # without graph updates Flax differentiates everything, keys too
        compat.pop(model, nnx.RngState)
    calls = {}
    for library, label, modes in ((compat, "compat", peers.MODES), (nnx, "nnx", peers.FLAX_MODES)):
        for mode, flags in modes.items():
            transformed = getattr(library, name)(function, **options, **flags)
            calls[f"{label} {mode}"] = functools.partial(transformed, model, models.make_input())
    return interleaved(calls, rounds)


def _one_layer(model, x):
    return jnp.sum(model.layers[0].linear(x))


def compiled_memory(kind, arrays, rounds):
    """Bytes of temporaries and outputs in the compiled train step."""
    objects, x = _objects(kind, arrays), models.make_input()
    function, written, constant = peers.flat_jit(models.train_step, objects, True, False)
    lowered = {peers.FLOOR: function.lower(written, constant, x)}
    lowered |= {n: jit(models.train_step).lower(*objects, x) for n, jit in peers.jits().items()}
    memory = {name: stage.compile().memory_analysis() for name, stage in lowered.items()}
    return {name: m.temp_size_in_bytes + m.output_size_in_bytes for name, m in memory.items()}


_MAPPED = {"in_axes": (None, 0), "out_axes": 0}
TIMES = {
    "empty": functools.partial(_step, models.empty_step),
    "tied": functools.partial(_step, models.empty_step, tied=True),
    "rebuilt": rebuilt,
    "train-and-eval": train_and_eval,
    "inference": functools.partial(_step, models.inference_step),
    "train": functools.partial(_step, models.train_step, writes=True),
    "train-donated": functools.partial(_step, models.train_step, writes=True, donate=True),
    "first-call": first_call,
    "vmap": functools.partial(_unjitted, "vmap", _one_layer, _MAPPED),
    "grad": functools.partial(_unjitted, "grad", _one_layer, {}),
    "scan": functools.partial(_unjitted, "scan", _one_layer, _MAPPED),
}
BYTES = {
    "call-memory": call_memory,
    "first-call-memory": first_call_memory,
    "compiled-memory": compiled_memory,
}
COMPILING = ("inference", "train", "train-donated", "compiled-memory")
"""These compile the whole model for each peer, which takes minutes at the larger sizes."""
