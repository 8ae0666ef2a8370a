"""Reading a model is not writing to it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import ONE, across, call, in_modes, shard_map
from support import Box, Gain, Meter, close, data, get

import compat


@across()
def test_reading_leaves_every_object_in_place(wrap, mode):
    ids, sizes, order = np.array([2**40 + 1]), [1, 2], {"z": 1, "a": 2}
    layers = {"z": Gain(3.0), "a": Gain(5.0)}
    model = Box(ids=ids, sizes=sizes, order=order, layers=data(layers), meter=Meter())
    weight = get(model.meter.w)

    def f(m, x):
        assert list(m.order) == list(m.layers) == ["z", "a"]
        return m.meter(x)

    wrap(f)(model, ONE)
    assert model.ids is ids and model.sizes is sizes and model.order is order
    assert model.layers is layers and list(layers) == ["z", "a"]
    if wrap is shard_map and mode == "legacy":  # `in_specs` places the caller's arrays, as in Flax
        close(get(model.meter.w), weight)
    else:
        assert get(model.meter.w) is weight


@pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap")
@across(without=("vmap", "scan", "scan_carry", "custom_vjp"))
def test_captured_model_can_be_passed_on_inside_plain_jax(wrap):
    model = Gain(3.0)
    close(jax.jit(jax.vmap(lambda x: wrap(call)(model, x)))(ONE[None]), 3 * ONE[None])


JAX = {
    "jit": jax.jit,
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda x: jax.lax.cond(True, f, f, x),
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
}


@pytest.mark.parametrize("outer", JAX)
@in_modes()
def test_scanning_model_works_inside_plain_jax(outer):
    stack, layer = Gain(np.float32([2, 3])), compat.remat(lambda x, m: m(x))
    tower = compat.scan(layer, in_axes=(compat.Carry, 0), out_axes=compat.Carry)
    close(JAX[outer](lambda x: tower(x, stack))(ONE), JAX[outer](lambda x: 6 * x)(ONE))


def memory(function, *args):
    found = function.lower(*args).compile().memory_analysis()
    return found.output_size_in_bytes, found.temp_size_in_bytes


def programs(lax, remat, scan, read):
    """The same programs, from our transforms on a module or from JAX's on its array."""

    def layer(m, x):
        return jnp.tanh(x @ read(m))

    return {
        "plain": layer,
        "remat": remat(layer),
        "scan": lambda m, x: scan(layer, m, x),
        "cond": lambda m, x: lax.cond(x[0] > 0, layer, lambda m, x: x, m, x),
        "fori": lambda m, x: lax.fori_loop(0, 8, lambda _, c: (c[0], layer(*c)), (m, x))[1],
        "remat_scan": lambda m, x: scan(remat(layer), m, x),
    }


OURS = programs(
    compat,
    compat.remat,
    lambda f, m, x: compat.scan(f, in_axes=(None, compat.Carry), out_axes=compat.Carry, length=8)(
        m, x
    ),
    lambda m: get(m.w),
)
PLAIN = programs(
    jax.lax,
    jax.checkpoint,
    lambda f, w, x: jax.lax.scan(lambda x, _: (f(w, x), None), x, length=8)[0],
    lambda w: w,
)
W, ROW = np.ones((64, 64), np.float32), np.ones(64, np.float32)


@pytest.mark.parametrize("name", OURS)
@in_modes()
def test_inference_needs_no_more_memory_than_plain_jax(name):
    output, temporary = memory(compat.jit(OURS[name]), Gain(W), ROW)
    plain_output, plain_temporary = memory(jax.jit(PLAIN[name]), W, ROW)
    assert output == plain_output
    assert temporary < plain_temporary + W.nbytes / 2


@pytest.mark.parametrize("name", ["scan", "remat_scan"])
@in_modes()
def test_gradient_needs_no_more_memory_than_plain_jax(name):
    ours = compat.jit(compat.grad(lambda m, x: OURS[name](m, x).sum(), wrt=nnx.Param))
    plain = jax.jit(jax.grad(lambda w, x: PLAIN[name](w, x).sum()))
    assert sum(memory(ours, Gain(W), ROW)) < sum(memory(plain, W, ROW)) + W.nbytes / 2


def test_scanned_layers_are_not_stacked_again(mode):
    stack = np.ones((4, 64, 64), np.float32)
    tower = compat.scan(lambda x, m: x @ get(m.w), in_axes=(compat.Carry, 0), out_axes=compat.Carry)
    plain = jax.jit(lambda x, ws: jax.lax.scan(lambda x, w: (x @ w, None), x, ws)[0])
    ours = memory(compat.jit(tower), ROW, Gain(stack))
    assert sum(ours) < sum(memory(plain, ROW, stack)) + W.nbytes / 2
