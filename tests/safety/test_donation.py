"""Donation frees only what the call replaces, and only once nothing can refuse the call."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P
from support import Box, Meter, close, get, line_mesh, put, refused

import compat


def twin_of(array):
    """Another array over the same memory."""
    return jax.make_array_from_single_device_arrays(
        array.shape, array.sharding, [shard.data for shard in array.addressable_shards]
    )


@pytest.mark.parametrize("is_sharded", [False, True])
def test_read_state_over_the_same_memory_stays_usable(is_sharded, mode):
    array = jnp.ones(4)
    if is_sharded:
        array = jax.device_put(array, NamedSharding(line_mesh(), P("all")))
    model = Box(a=nnx.Param(array), b=nnx.Param(twin_of(array)))
    step = compat.jit(lambda m: put(m.a, get(m.a) + 1), donate_argnums=0)
    step(model)
    old = get(model.a)
    step(model)
    assert old.is_deleted()
    put(model.b, twin_of(get(model.a)))
    step(model)
    put(model.a, twin_of(get(model.b)))
    step(model)
    close([get(model.a), get(model.b)], [[4.0] * 4, [3.0] * 4])


def test_two_written_variables_may_start_from_the_same_memory():
    array = jnp.ones(4)
    model = Box(a=nnx.Param(array), b=nnx.Param(twin_of(array)))
    compat.jit(lambda m: [put(v, get(v) + 1) for v in (m.a, m.b)], donate_argnums=0)(model)
    close([get(model.a), get(model.b)], [[2.0] * 4] * 2)


@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
def test_a_dict_that_is_passed_twice_is_refused_first():
    @compat.jit(donate_argnums=0)
    def f(model, first, second):
        first["x"] = model(first["x"])

    model, batch = Meter(), {"x": jnp.ones(2), "layer": Meter()}
    f(model, batch, dict(batch))
    with refused(model, batch, error=compat.AliasError):
        f(model, batch, batch)


def test_a_write_to_a_captured_model_is_refused_first():
    model, step = Meter(), compat.jit(Meter.__call__, donate_argnums=0)
    with refused(model, error=compat.CapturedWriteError):
        compat.grad(lambda x: step(model, 1.0) * x)(1.0)


def test_an_enclosing_call_that_fails_leaves_the_model_usable(mode):
    model, step = Meter(), compat.jit(Meter.__call__, donate_argnums=0)

    def failing(model, x):
        step(model, 1.0)
        raise KeyError("late")

    with refused(model, error=KeyError):
        compat.grad(failing, argnums=1)(model, 1.0)


def test_an_inlined_call_may_write_a_constant():
    model = Box(a=nnx.Param(jnp.array(1.0)), b=nnx.Param(jnp.array(2.0)))
    compat.jit(compat.jit(lambda m: put(m.a, 3.0), donate_argnums=0, inline=True))(model)
    close([get(model.a), get(model.b)], [3.0, 2.0])
