"""Branches and loop bodies run at each call, and so see every change."""

import collections
import dataclasses
import functools
import itertools
import random
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags
from flax import nnx
from safety.crossings import CONTROL_FLOW, CROSSINGS, ONE, in_modes
from support import Gain, close, get

import compat

FLOWS = {name: CROSSINGS[name] for name in CONTROL_FLOW}
FLOWS["in a new jit"] = lambda f: lambda m, x: compat.jit(CROSSINGS["cond"](f))(m, x)

PROGRAM = """
@dataclasses.dataclass
class Config:
    gain: float = 1.0
    sizes: tuple = (1,)
class Settings:
    shift = 0.0
    def __init__(self): self.rate = 1.0
class Model(Gain):
    power = 1
    def __call__(self, x): return super().__call__(x) ** self.power * SCALE
config, settings, SCALE, table = Config(), Settings(), 1.0, np.ones(2, np.float32)
params, options, model = {"w": jnp.array(1.0)}, {"k": 1}, Model()
def helper(x, extra=0.0): return x + 1 + extra
def use(settings): return settings.rate + settings.shift
def f(m, x):
    import library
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


@pytest.fixture
def names(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", types.ModuleType("library"))
    sys.modules["library"].GAIN = 1.0
    names = {"dataclasses": dataclasses, "np": np, "jnp": jnp, "Gain": Gain, "sys": sys}
    names |= {"__name__": __name__}
    exec(PROGRAM, names)
    return names


@pytest.mark.parametrize(("edit", "wrap"), list(zip(EDITS, itertools.cycle(FLOWS.values()))))
@in_modes()
def test_an_edit_is_seen(names, wrap, edit):
    wrapped = wrap(names["f"])
    before = wrapped(names["model"], ONE)
    exec(edit, names)
    after = names["f"](names["model"], ONE)
    assert after != before
    close(wrapped(names["model"], ONE), after)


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


def test_a_function_of_plain_numbers_is_traced_once_for_them(narrow_mode):
    scale, runs = 1.0, 0

    def branch(x):
        nonlocal runs
        runs += 1
        return jnp.sin(x) * scale

    for scale in (1.0, 1.0, 2.0, 2.0):
        close(compat.cond(True, branch, branch, ONE), np.sin(ONE) * scale)
    assert runs == 2


def test_any_other_function_runs_at_each_call(mode, tmp_path):
    flag, table = tmp_path / "flag", [1.0]
    name = str(flag)

    def by_import(x):
        import os

        return x + os.path.exists(name)

    cases = [
        (lambda x: x + flag.exists(), flag.touch),
        (by_import, flag.unlink),
        (lambda x, table=table: x * table[0], lambda: table.insert(0, 2.0)),
        (lambda x: x * np.random.RandomState(len(table)).rand(), table.clear),
    ]
    for branch, edit in cases:
        before = compat.cond(True, branch, branch, ONE)
        edit()
        close(compat.cond(True, branch, branch, ONE), branch(ONE))
        assert branch(ONE) != before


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
