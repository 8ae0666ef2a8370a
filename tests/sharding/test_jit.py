import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P
from support import Box, Tally, close, get, put, refused, using

import compat
from compat_engine.adapters.jax_adapter import use_mesh

W = np.arange(16, dtype=np.float32).reshape(4, 4) / 16
BATCH = np.arange(8, dtype=np.float32).reshape(2, 4)
COLUMNS, ROWS = P(None, "model"), P("data")


def layer():
    return Box(w=nnx.Param(jnp.asarray(W)), total=Tally(jnp.zeros(4)))


def forward(model, x):
    y = x @ get(model.w)
    put(model.total, get(model.total) + y.sum(0))
    return y


def lies(array, mesh, spec):
    return array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)


def by_kind(mesh):
    return {nnx.Param: NamedSharding(mesh, COLUMNS), ...: NamedSharding(mesh, P("model"))}


def check_placement(shardings, mesh, mode):
    model, rows = layer(), NamedSharding(mesh, ROWS)
    weights, step = (
        get(model.w),
        compat.jit(forward, in_shardings=(shardings, rows), out_shardings=rows),
    )
    for calls in (1, 2):
        y = step(model, BATCH)
        close(y, BATCH @ W)
        close(get(model.total), calls * (BATCH @ W).sum(0))
        assert lies(y, mesh, ROWS) and lies(get(model.total), mesh, P("model"))
    close(get(model.w), W)
    assert lies(get(model.w), mesh, COLUMNS) if mode == "legacy" else get(model.w) is weights


def test_written_state_is_placed_and_legacy_mode_places_the_rest(mode, mesh):
    check_placement(compat.prefix(layer(), by_kind(mesh)), mesh, mode)


def test_state_sharding_places_the_callers_arrays(mesh):
    with using("legacy"):
        check_placement(compat.StateSharding(by_kind(mesh)), mesh, "legacy")


def test_state_sharding_needs_legacy_mode(narrow_mode, mesh):
    model, shardings = layer(), (compat.StateSharding(by_kind(mesh)), None)
    with refused(model, error=compat.PrefixError, match=r"compat\.prefix"):
        compat.jit(forward, in_shardings=shardings)(model, BATCH)


def test_out_shardings_place_a_new_model_and_later_calls_leave_it_there(mode, mesh):
    shardings = compat.prefix(compat.eval_shape(layer), by_kind(mesh))
    model = compat.jit(layer, out_shardings=shardings)()
    close(compat.jit(forward)(model, BATCH), BATCH @ W)
    assert lies(get(model.w), mesh, COLUMNS) and lies(get(model.total), mesh, P("model"))
    assert lies(get(compat.clone(model, arrays=True).w), mesh, COLUMNS)


def test_one_variable_cannot_have_two_shardings(graph_mode, mesh):
    model, shardings = layer(), (NamedSharding(mesh, P()), NamedSharding(mesh, ROWS))
    with refused(model, error=compat.AliasError, match="Inconsistent aliasing"):
        compat.jit(lambda a, b: None, in_shardings=shardings)(model, model)


@pytest.mark.parametrize("kind", ["mesh", "explicit_mesh"])
def test_a_training_step_keeps_the_shardings(mode, kind, request):
    mesh = request.getfixturevalue(kind)

    @compat.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, compat.grad(lambda m: (x @ get(m.w)).sum(), wrt=nnx.Param)(model))

    with use_mesh(mesh):
        model = Box(w=nnx.Param(jax.device_put(W, NamedSharding(mesh, COLUMNS))))
        optimizer = compat.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        step(model, optimizer, jax.device_put(BATCH, NamedSharding(mesh, P())))
    close(get(model.w), W - 0.1 * BATCH.sum(0)[:, None])
    assert lies(get(model.w), mesh, COLUMNS)
    assert lies(get(optimizer.opt_state[0].trace["w"]), mesh, COLUMNS)


def test_explicit_axes_show_in_the_types_inside_and_in_eval_shape(mode, explicit_mesh):
    seen = []

    def double(model):
        seen.append(jax.typeof(get(model.w)).sharding.spec)
        return Box(w=nnx.Param(2 * get(model.w)))

    with use_mesh(explicit_mesh):
        model = Box(w=nnx.Param(jax.device_put(W, NamedSharding(explicit_mesh, COLUMNS))))
        doubled, abstract = compat.jit(double)(model), compat.eval_shape(double, model)
    close(get(doubled.w), 2 * W)
    assert seen == [COLUMNS] * 2
    assert get(doubled.w).sharding.spec == get(abstract.w).sharding.spec == COLUMNS
