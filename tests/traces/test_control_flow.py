"""Flax traces branches and loop bodies at each call, so ours must see all that it would."""

import collections
import dataclasses
import functools
import gc
import itertools
import pathlib
import random
import sys
import threading
import types
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags
from flax import nnx
from safety.crossings import CROSSINGS, ONE
from support import Gain, close, get

import compat

FLOWS = {name: CROSSINGS[name] for name in ("cond", "switch", "fori_loop", "while_loop")}
FLOWS["in a new jit"] = lambda f: lambda m, x: compat.jit(CROSSINGS["cond"](f))(m, x)

PROGRAM = """
@dataclasses.dataclass
class Config:
    gain: float = 1.0
    sizes: tuple = (1,)
class Settings:
    shift = 0.0
    def __init__(self): self.rate, self.unread = 1.0, 0
class Model(Gain):
    power = 1
    def __call__(self, x): return super().__call__(x) ** self.power * SCALE
config, settings, SCALE, table = Config(), Settings(), 1.0, np.ones(2, np.float32)
params, options, model, unread = {"w": jnp.array(1.0)}, {"k": 1}, Model(), 0
def helper(x, extra=0.0): return x + 1 + extra
def use(settings): return settings.rate + settings.shift
def f(m, x):
    import library
    runs.append(1)
    y = helper(m(x)) * config.gain * params["w"] + table.sum() + use(settings) + library.GAIN
    return y + sum(options.values()) + len(config.sizes) + abs(x)
"""
EDITS = [
    "def helper(x): return x + 10",
    "helper.__defaults__ = (3.0,)",
    "helper.__code__ = (lambda x, extra: x * 7).__code__",
    "config.gain = 2.0",
    "config = Config(sizes=(1, 2))",
    "SCALE = 4.0",
    "params = {'w': jnp.array(2.0)}",
    "params['w'] = jnp.array(2.0)",
    "options['more'] = 2",
    "table[0] = 5",
    "settings.rate = 3.0",
    "settings.shift = 3.0",
    "Settings.shift = 3.0",
    "Model.power = 2",
    "Model.__call__ = lambda self, x: 7 * x",
    "def abs(x): return -x",
    "sys.modules['library'].GAIN = 5.0",
]
HARMLESS = [
    "unread = 1",
    "settings.unread = 1",
    "SCALE = float('1.0')",
    "params = dict(params)",
    "model = Model(5.0)",
]


@pytest.fixture
def names(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", types.ModuleType("library"))
    sys.modules["library"].GAIN = 1.0
    names = {"dataclasses": dataclasses, "np": np, "jnp": jnp, "Gain": Gain, "sys": sys}
    names |= {"runs": [], "__name__": __name__}
    exec(PROGRAM, names)
    return names


def cases(edits):
    """Each edit under one of the flows in turn, and under the others among the slow tests."""
    for (at, edit), (turn, flow) in itertools.product(enumerate(edits), enumerate(FLOWS)):
        marks = () if at % len(FLOWS) == turn else pytest.mark.slow
        yield pytest.param(FLOWS[flow], edit, marks=marks, id=f"{flow}: {edit}")


@pytest.mark.parametrize(("wrap", "edit"), list(cases(EDITS)))
def test_an_edit_is_seen(names, wrap, edit):
    wrapped = wrap(names["f"])
    before = wrapped(names["model"], ONE)
    exec(edit, names)
    after = names["f"](names["model"], ONE)
    assert after != before
    close(wrapped(names["model"], ONE), after)


@pytest.mark.parametrize(("wrap", "edit"), list(cases(HARMLESS)))
def test_an_unchanged_function_is_not_traced_again(names, wrap, edit):
    wrapped = wrap(names["f"])
    wrapped(names["model"], ONE)
    exec(edit, names)
    got = wrapped(names["model"], ONE)
    assert len(names["runs"]) == 1
    close(got, names["f"](names["model"], ONE))


def counting():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count

    return draw


SOURCES = {
    "counter": counting,
    "iterator": lambda: functools.partial(next, itertools.count()),
    "queue": lambda: [3, 2, 1].pop,
    "generator": lambda: np.random.default_rng(0).random,
    "random": lambda: random.Random(0).random,
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_function_with_a_state_of_its_own_runs_at_each_call(make):
    draw, twin = make(), make()

    def body(_, x):
        return x + draw()

    for _ in range(3):
        close(compat.fori_loop(0, 1, body, ONE), ONE + twin())


def test_the_hidden_state_of_numpys_random_functions_is_seen():
    def body(_, x):
        return x + np.random.rand()

    for seed in range(3):
        np.random.seed(seed)
        close(compat.fori_loop(0, 1, body, ONE), ONE + np.random.RandomState(seed).rand())


def test_counting_the_traces_does_not_cause_them():
    calls, counts, stats = 0, {"calls": 0}, types.SimpleNamespace(calls=0)

    def branch(x):
        nonlocal calls
        calls += 1
        counts["calls"] += 1
        stats.calls += 1
        return x

    for _ in range(3):
        compat.cond(True, branch, jnp.negative, ONE)
    assert (calls, counts["calls"], stats.calls) == (1, 1, 1)


def test_flaxs_layers_and_jaxs_transforms_are_trusted():
    rngs, runs = nnx.Rngs(0), []
    layers = [nnx.Linear(2, 2, rngs=rngs), nnx.LayerNorm(2, rngs=rngs), nnx.gelu]
    attention = nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs)
    model, double = nnx.Sequential(*layers), jax.jit(jax.vmap(lambda x: 2 * x))
    graphdef, state = compat.split(Gain())

    def branch(m, x):
        runs.append(1)
        return compat.merge(graphdef, state)(double(attention(m(x))))

    for _ in range(3):
        compat.cond(True, branch, branch, model, jnp.ones((3, 2)))
    assert len(runs) == 1


def test_a_patched_layer_of_flaxs_is_seen(monkeypatch):
    def branch(m, x):
        return m(x)

    layer, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), jnp.ones(1)
    compat.cond(True, branch, branch, layer, x)
    monkeypatch.setattr(nnx.Linear, "__call__", lambda self, x: x + get(self.kernel)[0])
    close(compat.cond(True, branch, branch, layer, x), layer(x))


def test_jit_keeps_other_values_as_jax_does():
    scale = 1.0
    ours, plain = compat.jit(lambda x: x * scale), jax.jit(lambda x: x * scale)
    ours(ONE), plain(ONE)
    scale = 2.0
    assert ours(ONE) == plain(ONE) == ONE


def test_the_usual_configs_cost_no_trace():
    class Sizes(typing.NamedTuple):
        width: int = 2

    @dataclasses.dataclass
    class Config:
        sizes: Sizes
        folder: pathlib.Path
        lock: object
        step: int = 0

    config, runs = Config(Sizes(), pathlib.Path("out"), threading.Lock()), []

    def body(_, x):
        runs.append(1)
        return (lambda config: x * config.sizes.width + len(config.folder.name))(config)

    for config.step in range(3):
        close(compat.fori_loop(0, 1, body, ONE), 2 * ONE + 3)
    assert len(runs) == 1


def test_flags_order_and_format_fields_are_seen():
    values, order = flags.FlagValues(), collections.OrderedDict(a=1.0, b=2.0)
    flags.DEFINE_float("gain", 1.0, "", flag_values=values)
    values.mark_as_parsed()
    names = types.SimpleNamespace(label="a")
    cases = [
        (lambda x: x * values.gain, lambda: setattr(values, "gain", 2.0)),
        (lambda x: x * next(iter(order.values())), lambda: order.move_to_end("a")),
        (lambda x: x * len("{.label}".format(names)), lambda: setattr(names, "label", "ab")),  # noqa: UP032
    ]
    for branch, edit in cases:
        close(compat.cond(True, branch, branch, ONE), ONE)
        edit()
        close(compat.cond(True, branch, branch, ONE), 2 * ONE)


def test_the_garbage_collectors_callbacks_are_no_part_of_the_function():
    phases, runs = [], []

    def on_collection(phase, details):
        phases.insert(len(phases), phase)

    def branch(x):
        runs.append(1)
        gc.collect(0)
        return x

    gc.callbacks.append(on_collection)
    try:
        for _ in range(3):
            compat.cond(True, branch, branch, ONE)
    finally:
        gc.callbacks.remove(on_collection)
    assert phases and len(runs) == 1
