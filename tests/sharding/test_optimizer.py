"""Weights and optimizer state each stay on their own sharding."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P
from support import Box, close, get, put

import compat
from compat_engine.adapters import flax as flax_adapter
from compat_engine.adapters.jax_adapter import use_mesh

ONES, TX = jnp.ones((4, 4)), optax.sgd(0.1, momentum=0.9)


@pytest.fixture
def mesh_as_metadata(mesh):
    if not flax_adapter.shards_eagerly({}):
        pytest.skip("this Flax only annotates")
    try:
        nnx.Param(ONES, mesh=mesh, **{flax_adapter.sharding_key(): ("data", None)})
    except RuntimeError:
        pytest.skip("this Flax's own Variables need the mesh in the context")


def lies_on(variable, mesh, *spec):
    return get(variable).sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), 2)


@pytest.mark.usefixtures("mesh_as_metadata")
@pytest.mark.parametrize("wrap", [lambda f: f, compat.jit])
def test_state_is_sharded_on_the_mesh_in_the_metadata(wrap, mesh):
    def create():
        annotation = {flax_adapter.sharding_key(): ("data", None)}
        model = Box(w=nnx.Param(ONES, mesh=mesh, optimizer_sharding=(None, "model"), **annotation))
        return model, compat.Optimizer(model, TX, wrt=nnx.Param)

    model, optimizer = wrap(create)()
    assert lies_on(model.w, mesh, "data")
    assert lies_on(optimizer.opt_state[0].trace["w"], mesh, None, "model")


def test_flax_reads_the_optimizer_sharding():
    model = Box(w=nnx.Param(ONES, optimizer_sharding=("data", None), eager_sharding=False))
    specs = nnx.get_partition_spec(nnx.state(compat.Optimizer(model, TX, wrt=nnx.Param)))
    assert get(specs["opt_state"][0]["trace"]["w"]) == P("data", None)


@pytest.mark.parametrize("axes", ["mesh", "explicit_mesh"])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_step_leaves_both_where_they_are(axes, is_jitted, request):
    def step(model, optimizer):
        optimizer.update(model, grads=compat.grad(lambda m: get(m.w).sum())(model))

    mesh = request.getfixturevalue(axes)
    with use_mesh(mesh):
        weight = jax.device_put(ONES, NamedSharding(mesh, P()))
        model = Box(w=nnx.Param(weight, optimizer_sharding=("data", None)))
        optimizer = compat.Optimizer(model, TX, wrt=nnx.Param)
        moment = optimizer.opt_state[0].trace["w"]
        put(moment, jax.device_put(get(moment), NamedSharding(mesh, P("data", None))))
        step = compat.jit(step, max_traces=1) if is_jitted else step
        for _ in range(2):
            step(model, optimizer)
    close(get(model.w), ONES - 0.1 - 0.19)
    assert lies_on(model.w, mesh) and lies_on(moment, mesh, "data")


@pytest.mark.usefixtures("mesh_as_metadata")
@pytest.mark.parametrize("smallest", [2, 128])
def test_factored_state_is_not_sharded_like_its_weight(smallest, mesh):
    tx = optax.adafactor(0.1, min_dim_size_to_factor=smallest)
    model = Box(w=nnx.Param(ONES, mesh=mesh, **{flax_adapter.sharding_key(): ("data", "model")}))
    grads = compat.grad(lambda m: get(m.w).sum())(model)
    compat.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
    close(get(model.w), ONES + tx.update(ONES, tx.init(ONES), ONES)[0])
