import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Gain, Meter, Tied, X, close, get, refused

import compat


def f(m, x):
    return jnp.sin(m(x))


def plain(w, x):
    return jnp.sin(w * x)


def test_vjp_matches_jax_and_writes_once(mode):
    model = Meter()
    y, pull = compat.vjp(f, model, X, wrt=nnx.Param)
    want_y, want_pull = jax.vjp(plain, 2.0, X)
    close(y, want_y)
    for cotangent in (X, 2 * X):
        for_model, for_x = pull(cotangent)
        close(get(for_model["w"]), want_pull(cotangent)[0])
        close(for_x, want_pull(cotangent)[1])
    assert get(model.calls) == 1


def test_vjp_gradient_has_the_form_of_grads(mode):
    _, pull, aux = compat.vjp(has_aux=True)(lambda m: (m(X), 7))(Gain())
    (grads,) = pull(X)
    assert type(grads) is (nnx.State if mode == "legacy" else Gain) and aux == 7
    close(get(grads.w), X @ X)


def test_vjp_function_leaves_jit(mode):
    _, pull = compat.jit(lambda m: compat.vjp(lambda m: m(X), m))(Gain())
    close(get(pull(X)[0].w), X @ X)


def test_vjp_takes_a_module_as_the_cotangent_of_a_module(mode):
    _, pull = compat.vjp(lambda x: Gain(3 * x), X)
    close(pull(Gain(X))[0], 3 * X)


def test_vjp_refuses_a_cotangent_of_another_shape(mode):
    _, pull = compat.vjp(f, Gain(), X)
    with pytest.raises(compat.ArgumentError, match=r"float32\[2\].*float32\[3\]"):
        pull(X[:2])


@pytest.mark.parametrize("form", [lambda m: m, lambda m: nnx.state(m, nnx.Param)])
def test_jvp_matches_jax(mode, form):
    found = compat.jvp(f, (Gain(), X), (form(Gain(0.5)), X))
    close(found, jax.jvp(plain, (2.0, X), (0.5, X)))


def test_jvp_keeps_writes_and_returns_aux(mode):
    model = Meter()
    push = compat.jvp(has_aux=True)(lambda m: (m(X), get(m.calls)))
    y, tangent, aux = push((model,), (nnx.state(Gain(1.0)),))
    close((y, tangent), (2 * X, X))
    assert aux == 1 and get(model.calls) == 1


def test_tied_weights(graph_mode):
    close(compat.jvp(lambda m: m(1.0), (Tied(),), (Tied(1.0),))[1], 6.0)
    _, pull = compat.vjp(lambda m: m(1.0), Tied(), wrt=nnx.Param)
    close(jax.tree.leaves(pull(1.0)), [6.0])


@pytest.mark.parametrize(
    "tangents",
    [lambda: (X,), lambda: (Tied(), X), lambda: (nnx.state(Gain(np.ones(2))), X)],
    ids=["count", "structure", "shape"],
)
def test_jvp_refuses_tangents_that_do_not_fit(mode, tangents):
    model = Meter()
    with refused(model, error=compat.ArgumentError):
        compat.jvp(f, (model, X), tangents())


@pytest.mark.parametrize("tangent", [jnp.ones(3), jnp.ones(3, int)])
def test_a_tangent_for_an_integer_is_refused(tangent):
    with refused(error=compat.ArgumentError, match=r"`x` is .* int32"):
        compat.jvp(lambda x: x * 2.0, (jnp.arange(3),), (tangent,))
    for zero in (None, np.zeros(3, jax.dtypes.float0)):
        close(compat.jvp(lambda x, y: x * y, (jnp.arange(3), 1.0), (zero, 1.0))[1], jnp.arange(3))


def test_a_counter_may_have_float_zeros_for_a_tangent(mode):
    model = Meter(3.0)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), compat.state(model))
    close(compat.jvp(Meter.__call__, (model, X), (zeros, X))[1], 3 * X)
    with refused(model, error=compat.ArgumentError, match="calls"):
        compat.jvp(Meter.__call__, (model, X), (jax.tree.map(jnp.ones_like, zeros), X))
