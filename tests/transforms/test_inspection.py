"""`eval_shape`, `make_jaxpr`, `checkify` and `nnx.capture`."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import checkify
from support import Gain, Meter, Tied, X, close, contents, get

import compat


def test_eval_shape_builds_an_abstract_module(mode):
    model = compat.eval_shape(lambda: nnx.Linear(2**16, 2**17, rngs=nnx.Rngs(0)))
    kernel = get(model.kernel)
    assert type(model) is nnx.Linear and isinstance(kernel, jax.ShapeDtypeStruct)
    assert (kernel.shape, kernel.dtype, model.in_features) == ((2**16, 2**17), jnp.float32, 2**16)


def test_eval_shape_writes_nothing_and_takes_abstract_arguments(mode):
    model = Meter()
    before = contents(model)
    for given in (model, compat.eval_shape(Meter)):
        assert compat.eval_shape(lambda m, *, x: m(x), given, x=X).shape == X.shape
    assert compat.eval_shape(model, X).shape == X.shape
    assert contents(model) == before


def test_eval_shape_of_a_returned_input_leaves_the_input_real():
    model = Gain(X)
    assert get(compat.eval_shape(lambda m: m, model).w).shape == X.shape
    close(get(model.w), X)


def test_eval_shape_keeps_sharing(graph_mode):
    model = compat.eval_shape(Tied)
    assert model.a.w is model.b.w


def test_make_jaxpr_has_outputs_only_for_the_result_and_writes(mode):
    model, trace = Meter(), compat.make_jaxpr(lambda m, x: m(x))
    assert len(trace(Gain(), X).out_avals) == 1
    assert len(trace(model, X).out_avals) == 2
    assert get(model.calls) == 0


def test_make_jaxpr_options(mode):
    trace = compat.make_jaxpr(lambda m, n: m(jnp.ones(n)), static_argnums=1, return_shape=True)
    jaxpr, shape = trace(Gain(), 4)
    assert shape.shape == (4,) and len(jaxpr.in_avals) == 1


def positive(m, x):
    y = m(x)
    checkify.check(y > 0, "got {}", y)
    return y


@pytest.mark.parametrize("outer", [lambda f: f, compat.jit])
def test_checkify_returns_the_error_and_keeps_writes(mode, outer):
    model, f = Meter(), outer(compat.checkify(positive))
    error, y = f(model, 1.0)
    assert error.get() is None and y == 2
    assert "got -2" in f(model, -1.0)[0].get()
    assert get(model.calls) == 2


def test_checkify_sees_through_jit_with_float_checks(mode):
    f = compat.checkify(compat.jit(lambda m: jnp.log(m(-1.0))), errors=checkify.float_checks)
    assert "nan" in f(Meter())[0].get()


@pytest.mark.skipif(not hasattr(nnx, "capture"), reason="this Flax has no capture")
def test_capture_collects_what_is_sown_inside_a_transform(mode):
    def f(m, x):
        m.sow(nnx.Intermediate, "seen", m(x))

    _, found = nnx.capture(compat.jit(f), nnx.Intermediate)(Gain(), X)
    close(get(found["seen"])[0], 2 * X)
