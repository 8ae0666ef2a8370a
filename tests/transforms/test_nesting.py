"""Transforms inside one another, against Python loops and plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import MODES, Meter, Tally, X, close, get, put, using

import compat
from compat import Carry


def test_training_through_jit_grad_scan_remat(mode):
    traces = []

    @compat.scan(in_axes=(Carry, 0), out_axes=Carry)
    @compat.remat
    def tower(h, layer):
        traces.append(1)
        return jnp.tanh(layer(h))

    @compat.jit(donate_argnums=0)
    def train(stack):
        loss, grads = compat.value_and_grad(lambda m: tower(X, m).sum(), wrt=nnx.Param)(stack)
        put(stack.w, get(stack.w) - 0.1 * get(grads["w"]))
        return loss

    def plain(ws):
        return jnp.tanh(ws[2] * jnp.tanh(ws[1] * jnp.tanh(ws[0] * X))).sum()

    stack, ws = compat.vmap(Meter)(jnp.array(X)), X
    for _ in range(3):
        loss, grads = jax.value_and_grad(plain)(ws)
        ws = ws - 0.1 * grads
        close(train(stack), loss)
    close(get(stack.w), ws)
    close(get(stack.calls), [3, 3, 3])
    assert len(traces) == 1


def test_vmap_cond_fori_loop(mode):
    def repeat(m, steps):
        return compat.fori_loop(0, steps, lambda _, c: (c[0], c[0](c[1])), (m, 1.0))[1]

    def member(m, steps):
        return compat.cond(get(m.w) > 0, repeat, lambda m, steps: 0.0, m, steps)

    models, steps = compat.vmap(Meter)(X), np.int32([1, 2, 3])
    close(compat.vmap(member)(models, steps), np.where(X > 0, X**steps, 0))
    close(get(models.calls), [1, 0, 3])


def test_per_example_gradients(mode):
    model = Meter()
    each = compat.vmap(compat.grad(lambda m, x: m(x) ** 2, wrt=nnx.Param), in_axes=(None, 0))
    close(get(compat.jit(each)(model, X)["w"]), 4 * X**2)
    assert get(model.calls) == 1


def test_structure_change_travels_out_of_nested_transforms():
    def inner(m):
        m.new = Tally(m(1.0))
        return get(m.new)

    model = compat.vmap(Meter)(X)
    compat.jit(compat.vmap(compat.grad(compat.remat(inner))))(model)
    close(get(model.new), X)


# Each runs `f(m, x)` once, and can be differentiated and traced.
LAYERS = {
    "jit": compat.jit,
    "remat": compat.remat,
    "vmap": lambda f: lambda m, x: compat.vmap(f, in_axes=(None, 0))(m, x[None])[0],
    "scan": lambda f: compat.scan(f, in_axes=(None, Carry), out_axes=Carry, length=1),
    "grad": lambda f: lambda m, x: compat.value_and_grad(f, argnums=1)(m, x)[0],
    "cond": lambda f: lambda m, x: compat.cond(get(m.w) > 0, f, lambda m, x: x, m, x),
    "fori": lambda f: lambda m, x: compat.fori_loop(0, 1, lambda _, c: (c[0], f(*c)), (m, x))[1],
}
# The modes take turns, so that each transform meets each mode on the inside and on the outside.
PAIRS = [
    (*pair, name)
    for pair, name in zip(itertools.product(LAYERS, LAYERS), itertools.cycle(MODES), strict=False)
]


@pytest.mark.parametrize(("outer", "inner", "name"), PAIRS)
def test_every_pair_gives_value_gradient_and_state(outer, inner, name):
    model, f = Meter(), LAYERS[outer](LAYERS[inner](lambda m, x: m(m(x))))
    with using(name):
        value, grads = compat.jit(compat.value_and_grad(f, wrt=nnx.Param))(model, 1.5)
    close((value, get(grads["w"])), (6.0, 6.0))
    assert get(model.calls) == 2
