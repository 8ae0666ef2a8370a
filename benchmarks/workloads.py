"""What is measured. Each workload gives one number for each peer."""

import functools
import itertools

import jax
import jax.numpy as jnp
import models
import numpy as np
import peers
import uncached
from flax import nnx
from measuring import peak_bytes

import compat


def _objects(kind, arrays, tied=False):
    model = models.make_model(kind, arrays, tied)
    return model, models.make_optimizer(model)


def _step(step, kind, arrays, timer, **options):
    objects = _objects(kind, arrays, options.get("tied", False))
    if step is models.inference_step:
        objects[0].eval()
    like = None if options.get("tied") else (kind, arrays)
    return timer(peers.calls(step, objects, models.make_input(), like=like, **options))


def _in_turn(variants, timer):
    """An empty step that is given other objects with each call."""
    x = models.make_input()

    def rotating(function):
        following = itertools.cycle(variants)
        return lambda: function(*next(following), x)

    calls = {peers.FLOOR: peers.calls(models.empty_step, variants[0], x)[peers.FLOOR]}
    calls |= {name: rotating(jit(models.empty_step)) for name, jit in peers.jits().items()}
    return timer(calls)


def rebuilt(kind, arrays, timer):
    """Rebuilding is not timed: each call gets one of three copies that were made ahead."""
    objects = _objects(kind, arrays)
    return _in_turn([compat.clone(objects) for _ in range(3)], timer)


def train_and_eval(kind, arrays, timer):
    objects = _objects(kind, arrays)
    training, evaluating = compat.clone(objects), compat.clone(objects)
    training[0].train()
    evaluating[0].eval()
    return _in_turn([training, evaluating], timer)


def _first_calls(kind, arrays):
    objects, x = _objects(kind, arrays), models.make_input()

    def first_call(jit):
        return jit(lambda model, optimizer, x: None)(*objects, x)

    return {name: functools.partial(first_call, jit) for name, jit in peers.jits().items()}


def first_call(kind, arrays, timer):
    """A new function each time: planning, tracing and compiling an empty step."""
    return timer(_first_calls(kind, arrays), most_rounds=5)


def first_call_memory(kind, arrays, timer):
    return {name: peak_bytes(call) for name, call in _first_calls(kind, arrays).items()}


def call_memory(kind, arrays, timer):
    calls = peers.calls(models.empty_step, _objects(kind, arrays), models.make_input())
    for call in calls.values():
        call()
    return {name: peak_bytes(call) for name, call in calls.items()}


def kept_scan(kind, arrays, timer):
    """One wrapper is called again, outside `jit`."""
    model, x = models.make_model(kind, arrays), models.make_input()
    model.eval()
    calls = {}
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            scanned = library.scan(_one_layer, **_MAPPED, **flags)
            calls[f"{label} {mode}"] = functools.partial(scanned, model, x)
    return timer(calls)


def _one_layer(model, x):
    return jnp.sum(model.layers[0].linear(x))


def captured(kind, arrays, timer):
    """A function that is passed only its input, and reads the whole model by closure."""
    model, x = models.make_model(kind, arrays), models.make_input()
    model.eval()
    jits = {peers.FLOOR: jax.jit} | peers.jits()
    calls = {name: functools.partial(jit(lambda x: model(x)), x) for name, jit in jits.items()}
    return timer(calls)


def _inline_cond(library, flags, model, x):
    return library.cond(
        True, lambda m, x: _one_layer(m, x), lambda m, x: -_one_layer(m, x), model, x, **flags
    )


def _inline_scan(library, flags, model, x):
    return library.scan(lambda m, x: _one_layer(m, x), **_MAPPED, **flags)(model, x)


def _inline(run, kind, arrays, timer):
    """Control flow outside `jit`, on functions that are made anew at each call."""
    model, x = models.make_model(kind, arrays), models.make_input()
    calls = {}
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            calls[f"{label} {mode}"] = functools.partial(run, library, flags, model, x)
    return timer(calls)


def _graph_function(name, kind, arrays, timer):
    """Each peer gets its own copy, and the states that its own library makes of another."""
    objects, calls = _objects(kind, arrays), {}
    for library, label, modes in peers.LIBRARIES:
        for mode, flags in modes.items():
            flags = {"graph": flags["graph"]} if flags else {}
            own, (graphdef, state) = compat.clone(objects), library.split(objects, **flags)
            arguments = {"merge": (graphdef, state), "update": (own, state)}.get(name, (own,))
            if library is nnx and name in ("merge", "update"):
                flags = {}  # these follow the GraphDef, or have one way only
            function = functools.partial(getattr(library, name), *arguments, **flags)
            calls[f"{label} {mode}"] = functools.partial(_without_result, function)
    return timer(calls)


def _without_result(function):
    """Waiting for a model would take longer than making it."""
    function()


class Vocabulary(dict):
    pass


def _holding(make_table, kind, arrays, timer):
    """An empty step on a model that holds a table of 50,000 entries."""
    objects, x = _objects(kind, arrays), models.make_input()
    objects[0].table = make_table(range(50_000))
    steps = {name: jit(models.empty_step) for name, jit in peers.jits().items()}
    return timer({n: functools.partial(f, *objects, x) for n, f in steps.items()})


def captured_tables(are_fixed, kind, arrays, timer):
    """A captured model, with and without a 60 MB NumPy table and 500,000 words."""
    calls, x = {}, models.make_input()
    for label, rows, count in (("without", 1, 1), ("compat", 15_000, 500_000)):
        model, table = models.make_model(kind, arrays), np.ones((rows, 1000), np.float32)
        table.flags.writeable = not are_fixed
        model.table = nnx.Variable(table)
        model.words = (tuple if are_fixed else list)(f"word {n}" for n in range(count))
        for mode, flags in peers.MODES.items():
            function = compat.jit(_reader_of(model), **flags)
            calls[f"{label} {mode}"] = functools.partial(function, x)
    return timer(calls)


def _reader_of(model):
    return lambda x: _one_layer(model, x) + model.table[0, 0] + len(model.words)


def compiled_memory(kind, arrays, timer):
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
    "trace": uncached.trace,
    "trace-new-model": functools.partial(uncached.trace, is_new_model=True),
    "captured": captured,
    "captured-tables": functools.partial(captured_tables, False),
    "fixed-tables": functools.partial(captured_tables, True),
    "set": functools.partial(_holding, set),
    "dict-subclass": functools.partial(_holding, lambda ns: Vocabulary({str(n): n for n in ns})),
    "tuple-keys": functools.partial(_holding, lambda ns: {(n, n): n for n in ns}),
    **{n: functools.partial(_graph_function, n) for n in ("split", "state", "merge", "update")},
    "inline-cond": functools.partial(_inline, _inline_cond),
    "inline-scan": functools.partial(_inline, _inline_scan),
    "vmap": uncached.vmap,
    "grad": uncached.grad,
    "default-grad": uncached.default_grad,
    "scan": kept_scan,
}
BYTES = {
    "call-memory": call_memory,
    "first-call-memory": first_call_memory,
    "compiled-memory": compiled_memory,
}
COMPILING = ("captured", "inference", "train", "train-donated", "compiled-memory")
"""These compile the whole model for each peer, which takes minutes at the larger sizes."""
