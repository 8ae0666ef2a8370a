"""`jacfwd`, `jacrev` and `hessian` against JAX's, on the same weights as plain arrays."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Meter, Tally, Tied, X, close, contents, get, needs_refs, refused

import compat

each = pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])


def same_leaves(got, want):
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    for pair in zip(got, want, strict=True):
        close(*pair)


@each
def test_agrees_with_jax_and_writes_once(name, mode):
    runs, model = [], Meter(2.0)

    def f(model, x):
        runs.append(1)
        return {"y": jnp.sin(model(x)), "z": (x**3).sum()}, x.max()

    found, aux = getattr(compat, name)(f, argnums=(0, 1), wrt=nnx.Param, has_aux=True)(model, X)
    plain = getattr(jax, name)(lambda w, x: {"y": jnp.sin(w * x), "z": (x**3).sum()}, (0, 1))
    same_leaves(found, plain(2.0, X))
    assert list(found) == ["y", "z"] and list(found["y"][0]) == ["w"]
    assert (aux, get(model.calls), len(runs)) == (X.max(), 1, 1)


@each
def test_statistics_and_streams_end_as_after_one_eager_call(name):
    def make():
        rngs = nnx.Rngs(0)
        return Box(norm=nnx.BatchNorm(1, momentum=0.5, rngs=rngs), drop=nnx.Dropout(0.5, rngs=rngs))

    def f(model, x):
        return model.drop(model.norm(x))

    model, twin, x = make(), make(), jnp.array([[1.0], [3.0]])
    compat.jit(getattr(compat, name)(f, argnums=1))(model, x)
    f(twin, x)
    assert contents(model) == contents(twin)


@each
def test_the_form_is_that_of_grad(name, mode):
    model = Box(w=nnx.Param(jnp.ones(2)))
    found = getattr(compat, name)(lambda m: (get(m.w) ** 2).sum())(model)
    assert type(found) is type(compat.grad(lambda m: get(m.w).sum())(model))


@each
def test_a_shared_variable_counts_once(name, graph_mode):
    found = getattr(compat, name)(lambda m: m(X), wrt=nnx.Param)(Tied(3.0))
    same_leaves(found, getattr(jax, name)(lambda w: w * w * X)(3.0))


@each
def test_an_integer_is_refused_by_name(name, narrow_mode):
    model = Meter()
    with refused(model, error=compat.ArgumentError, match=r"m\.calls.*wrt=nnx.Param"):
        getattr(compat, name)(lambda m: m(X))(model)


@each
@needs_refs
def test_refs_are_read_and_written_once(name):
    model = Box(w=nnx.Param(jnp.array(2.0), ref=True), calls=Tally(jnp.array(0), ref=True))

    def f(m):
        m.calls[...] += 1
        return m.w[...] ** 3 * X

    found = getattr(compat, name)(f, wrt=nnx.Param)(model)
    same_leaves(found, getattr(jax, name)(lambda w: w**3 * X)(2.0))
    assert model.calls[...] == 1


@each
def test_a_filter_that_matches_nothing_gives_an_empty_state(name):
    model = Meter()
    assert getattr(compat, name)(Meter.__call__, wrt=nnx.Cache)(model, X) == nnx.State({})
    assert get(model.calls) == 1
