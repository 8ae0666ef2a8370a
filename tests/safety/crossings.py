"""Each transform as a wrapper that runs `f(model, x) -> scalar` exactly once, as Python would."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from support import MODES, close, contents, line_mesh

import compat

ONE = np.float32(1.5)


def vmap(f):
    mapped = compat.vmap(f, in_axes=None, axis_size=1)
    return lambda m, x: np.asarray(mapped(m, x))[0]


def pmap(f):
    # JAX wants a mapped argument. It is not `x`, so that the devices write alike.
    mapped = compat.pmap(lambda m, x, _: f(m, x), in_axes=(None, None, 0))
    return lambda m, x: mapped(m, x, np.zeros(4))[-1]


def shard_map(f):
    return compat.shard_map(f, mesh=line_mesh(), in_specs=P(), out_specs=P())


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


def custom_jvp(f):
    function = compat.custom_jvp(f)
    function.defjvp(lambda primals, tangents: (f(*primals), None))
    return function


def jacfwd(f):
    def with_value(m, x):
        return (y := f(m, x)), y

    differentiated = compat.jacfwd(with_value, argnums=1, has_aux=True)
    return lambda m, x: differentiated(m, x)[1]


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
    "pmap": pmap,
    "shard_map": shard_map,
    "scan": scan,
    "scan_carry": scan_carry,
    "grad": grad,
    "vjp": lambda f: lambda m, x: compat.vjp(f, m, x, wrt=nnx.Param)[0],
    "jvp": lambda f: lambda m, x: compat.jvp(functools.partial(f, m), (x,), (x,))[0],
    "custom_vjp": custom_vjp,
    "custom_jvp": custom_jvp,
    "jacfwd": jacfwd,
    "cond": lambda f: lambda m, x: compat.cond(True, f, f, m, x),
    "switch": lambda f: lambda m, x: compat.switch(1, [f, f], m, x),
    "fori_loop": fori_loop,
    "while_loop": while_loop,
    "checkify": checkify,
}
LOOPS = ("scan", "scan_carry", "fori_loop", "while_loop")
KEPT = ("jit", "remat", "pmap", "scan")
CONTROL_FLOW = ("cond", "switch", "fori_loop", "while_loop")
CACHED = (*KEPT, *CONTROL_FLOW)
PER_DEVICE = ("pmap", "shard_map")
NARROW, GRAPH = ("tree", "shared"), ("legacy", "shared")


def across(*names, without=(), modes=tuple(MODES), on_every_row=False):
    """Runs the test with a `wrap` for each named transform, or for all, in each of the modes.

    The whole product takes too long for every row of the matrix. So only `jit` and the first of
    the modes always run, and the rest is marked slow, unless `on_every_row` is set.
    """

    def case(name, mode):
        always = on_every_row or name == "jit" or mode == modes[0]
        marks = () if always else pytest.mark.slow
        return pytest.param(CROSSINGS[name], mode, id=f"{name}-{mode}", marks=marks)

    chosen = [name for name in names or CROSSINGS if name not in without]
    return _with_modes(("wrap", "mode"), [case(name, mode) for name in chosen for mode in modes])


def in_modes(modes=tuple(MODES)):
    """As `across`, for a test that brings its own transforms. All but the first mode are slow."""
    others = [pytest.param(mode, marks=pytest.mark.slow) for mode in modes[1:]]
    return _with_modes("mode", [modes[0], *others])


def _with_modes(parameters, cases):
    parametrize = pytest.mark.parametrize(parameters, cases, indirect=["mode"])
    return lambda test: parametrize(pytest.mark.usefixtures("mode")(test))


def call(m, x):
    return m(x)


def agrees_with_eager(wrap, f, make, calls=1):
    """Values and final state equal those of a twin that ran in plain Python."""
    model, twin, wrapped = make(), make(), wrap(f)
    for _ in range(calls):
        close(wrapped(model, ONE), f(twin, ONE))
    assert contents(model) == contents(twin)
    return model


def error_for_an_edit(mode):
    """In a loop step or a branch. The narrow modes refuse an edit before control flow sees it."""
    return compat.ControlFlowError if mode == "legacy" else compat.StructureError
