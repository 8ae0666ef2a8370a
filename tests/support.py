"""Small models and checks for the tests. They work on every supported Flax."""

import contextlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import compat

MODES = {"legacy": (True, True), "shared": (True, False), "tree": (False, False)}
X = np.array([0.5, -1.0, 2.0], np.float32)

needs_refs = pytest.mark.skipif(
    not hasattr(nnx, "var_defaults"), reason="this Flax has no `ref=True`"
)


@contextlib.contextmanager
def using(mode):
    graph, updates = MODES[mode]
    with compat.set_graph_mode(graph), compat.set_graph_updates(updates):
        yield


def line_mesh():
    return jax.sharding.Mesh(np.array(jax.devices()), ("all",))


def get(variable):
    """The value of a Variable, or of a leaf of a `State`."""
    return variable.get_value() if hasattr(type(variable), "get_value") else variable.value


def put(variable, value):
    if hasattr(type(variable), "set_value"):
        variable.set_value(value)
    else:
        variable.value = value


def data(value):
    """Marks a container of arrays or modules as data, on the Flax releases that want that."""
    return nnx.data(value) if hasattr(nnx, "data") else value


def close(got, want):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def contents(value, seen=None):
    """Everything in some objects as plain Python, with sharing. Raises if it meets a tracer."""
    seen = {} if seen is None else seen
    if isinstance(value, (jax.Array, np.ndarray, jax.core.Tracer)):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(value) if is_key else value).tolist()
    if isinstance(value, (nnx.Variable, getattr(nnx, "Pytree", nnx.Object))):
        if id(value) in seen:
            return f"reference {seen[id(value)]}"
        seen[id(value)] = len(seen)
        if isinstance(value, nnx.Variable):
            return type(value), dict(value.get_metadata()), contents(get(value), seen)
        names = sorted((n for n in vars(value) if "__" not in str(n)[1:]), key=str)
        return type(value), {name: contents(vars(value)[name], seen) for name in names}
    if isinstance(value, Mapping):
        return {key: contents(value[key], seen) for key in sorted(value, key=str)}
    if isinstance(value, (list, tuple)):
        return [contents(item, seen) for item in value]
    return value


@contextlib.contextmanager
def refused(*objects, error=compat.CompatError, match=None):
    """The block must raise, and leave the objects as they were."""
    before = contents(objects)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert contents(objects) == before


class Tally(nnx.Variable):
    pass


class Box(nnx.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


class Gain(nnx.Module):
    def __init__(self, w=2.0):
        self.w = nnx.Param(jnp.asarray(w))

    def __call__(self, x):
        return get(self.w) * x


class Meter(Gain):
    """Counts its calls."""

    def __init__(self, w=2.0):
        super().__init__(w)
        self.calls = Tally(jnp.array(0))

    def __call__(self, x):
        put(self.calls, get(self.calls) + 1)
        return super().__call__(x)


class Tied(nnx.Module):
    def __init__(self, w=3.0):
        self.a, self.b = Gain(w), Gain(w)
        self.b.w = self.a.w

    def __call__(self, x):
        return self.b(self.a(x))
