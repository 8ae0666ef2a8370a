"""Programs that differ in one detail run in turn. Each gives the bits of a fresh compilation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings, strategies as st
from seeding import seeded

import compat

X = np.array([-0.0, 1.5, -2.0, 3.0], np.float32)
NUMBERS = [0.0, -0.0, 1.0, 1, True, float("nan"), 1 + 2**-23]


def with_slope(slope):
    f = jax.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda xs, ts: (2 * xs[0], slope * ts[0]))
    return f


def on_host(k, x):
    y = jax.pure_callback(lambda x: np.float32(x + k), x, jax.lax.stop_gradient(x))
    return x + y


def take(fill, x):
    return x.at[np.array([0, 1, 2, 9])].get(mode="fill", fill_value=fill)


# Each step has a detail, and the values that it can take.
STEPS = {
    "literal": (lambda k, x: x * k, NUMBERS),
    "0-d array": (lambda k, x: x * np.array(k, np.float32), NUMBERS),
    "constant": (lambda k, x: x * np.full(4, k, np.float32), NUMBERS),
    "constant of a jit": (lambda k, x: jax.jit(lambda x: x * np.full(4, k, "f4"))(x), NUMBERS),
    "literal of a loop": (lambda k, x: jax.lax.fori_loop(0, 1, lambda _, x: x * k, x), NUMBERS),
    "parameter": (take, [0.0, -0.0, 1.0]),
    "power": (lambda k, x: x**k, [2, 3]),
    "primitive": (lambda f, x: f(x), [jnp.sin, jnp.cos, jax.nn.relu, jax.nn.relu6]),
    "wiring": (lambda k, x: jnp.subtract(*(x, jnp.sin(x))[::k]), [1, -1]),
    "output": (lambda k, x: (jnp.sin(x), jnp.cos(x))[k], [0, 1]),
    "type": (lambda t, x: (x / 3).astype(t).astype(x.dtype), [jnp.float16, jnp.bfloat16]),
    "rule": (lambda k, x: with_slope(k)(x), [1.0, 3.0]),
    "callback": (on_host, [1, 2]),
}
FLOWS = {
    "cond": lambda lax, f, x: lax.cond(x[1] > 0, f, jnp.negative, x),
    "switch": lambda lax, f, x: lax.switch(jnp.int32(x[1]), [jnp.negative, f], x),
    "fori_loop": lambda lax, f, x: lax.fori_loop(0, 2, lambda _, x: f(x), x),
    "map": lambda lax, f, x: lax.map(f, jnp.stack([x, -x])),
}


@st.composite
def neighbours(draw):
    """Two programs with the same steps. They differ in one detail."""
    names = draw(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=2))
    first = [(name, draw(st.sampled_from(STEPS[name][1]))) for name in names]
    name, detail = first[0]
    other = draw(st.sampled_from([value for value in STEPS[name][1] if value is not detail]))
    return first, [(name, other), *first[1:]]


def bits(array):
    return np.where(np.isnan(array), np.nan, array).tobytes()


@settings(seeded)
@given(neighbours(), st.sampled_from(sorted(FLOWS)), st.booleans())
def test_a_kept_program_gives_what_a_fresh_one_does(pair, flow, is_differentiated):
    def run(lax, steps):
        def f(x):
            return functools.reduce(lambda x, step: STEPS[step[0]][0](step[1], x), steps, x)

        whole = functools.partial(FLOWS[flow], lax, f)
        return jax.jvp(whole, (X,), (X,))[1] if is_differentiated else whole(jnp.asarray(X))

    expected = [bits(run(jax.lax, steps)) for steps in pair]
    for turn in (0, 1, 0):
        assert bits(run(compat, pair[turn])) == expected[turn]
