"""Each transform as a wrapper that runs `f(model, x) -> scalar` exactly once, as Python would."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import MODES, close, contents

import compat

ONE = np.float32(1.5)


def vmap(f):
    mapped = compat.vmap(f, in_axes=None, axis_size=1)
    return lambda m, x: np.asarray(mapped(m, x))[0]


def scan(f):
    scanned = compat.scan(f, in_axes=(None, None), out_axes=0, length=1)
    return lambda m, x: np.asarray(scanned(m, x))[0]


def scan_carry(f):
    axes = (compat.Carry, None), (compat.Carry, 0)
    scanned = compat.scan(lambda m, x: (m, f(m, x)), in_axes=axes[0], out_axes=axes[1], length=1)
    return lambda m, x: np.asarray(scanned(m, x)[1])[0]


def grad(f):
    differentiated = compat.value_and_grad(f, argnums=1)
    return lambda m, x: differentiated(m, x)[0]


def custom_vjp(f):
    function = compat.custom_vjp(f)
    function.defvjp(lambda m, x: (f(m, x), None), lambda saved, g: (None, None))
    return function


def fori_loop(f):
    def body(_, carry):
        return carry[0], f(*carry)

    return lambda m, x: compat.fori_loop(0, 1, body, (m, x))[1]


def while_loop(f):
    def is_first(carry):
        return carry[0]

    def body(carry):
        return jnp.array(False), carry[1], f(*carry[1:])

    return lambda m, x: compat.while_loop(is_first, body, (np.True_, m, x))[2]


def checkify(f):
    checked = compat.checkify(f)
    return lambda m, x: checked(m, x)[1]


CROSSINGS = {
    "jit": compat.jit,
    "remat": compat.remat,
    "vmap": vmap,
    "scan": scan,
    "scan_carry": scan_carry,
    "grad": grad,
    "vjp": lambda f: lambda m, x: compat.vjp(f, m, x, wrt=nnx.Param)[0],
    "jvp": lambda f: lambda m, x: compat.jvp(functools.partial(f, m), (x,), (x,))[0],
    "custom_vjp": custom_vjp,
    "cond": lambda f: lambda m, x: compat.cond(True, f, f, m, x),
    "switch": lambda f: lambda m, x: compat.switch(1, [f, f], m, x),
    "fori_loop": fori_loop,
    "while_loop": while_loop,
    "checkify": checkify,
}
LOOPS = ("scan", "scan_carry", "fori_loop", "while_loop")
CACHED = ("jit", "remat", "scan", "cond", "switch", "fori_loop", "while_loop")
NARROW, GRAPH = ("shared", "tree"), ("legacy", "shared")


def across(*names, without=()):
    """Gives the test a `wrap` for each named transform, or for all of them."""
    chosen = [name for name in names or CROSSINGS if name not in without]
    return pytest.mark.parametrize("wrap", [CROSSINGS[name] for name in chosen], ids=chosen)


def across_modes(*names, without=(), modes=tuple(MODES)):
    """As `across`, with the modes taking turns: every combination would take too long."""
    chosen = [name for name in names or CROSSINGS if name not in without]

    def parametrize(test):
        turns = enumerate(chosen, len(test.__name__))  # so that tests start from different modes
        pairs = [(name, modes[turn % len(modes)]) for turn, name in turns]
        cases = [pytest.param(CROSSINGS[n], mode, id=f"{n}-{mode}") for n, mode in pairs]
        return pytest.mark.parametrize(("wrap", "mode"), cases, indirect=["mode"])(test)

    return parametrize


def call(m, x):
    return m(x)


def agrees_with_eager(wrap, f, make, calls=1):
    """Values and final state equal those of a twin that ran in plain Python."""
    model, twin, wrapped = make(), make(), wrap(f)
    for _ in range(calls):
        close(wrapped(model, ONE), f(twin, ONE))
    assert contents(model) == contents(twin)
    return model


def agrees_or_is_refused(wrap, f, make):
    model, twin = make(), make()
    before = contents(model)
    try:
        result = wrap(f)(model, ONE)
    except compat.CompatError:
        assert contents(model) == before
    else:
        close(result, f(twin, ONE))
        assert contents(model) == contents(twin)
