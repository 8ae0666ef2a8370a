"""`pmap` and `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P
from support import Box, Gain, Meter, Tally, close, get, put, refused, using

import compat
from compat_engine.adapters.jax_adapter import use_mesh

V = np.arange(1.0, 5.0, dtype=np.float32)


def scaled_sum(model, x):
    put(model.total, get(model.total) + x)
    return get(model.w) * x


def accumulator():
    return Box(w=nnx.Param(jnp.array(2.0)), total=Tally(jnp.ones(4)))


def test_pmap_writes_each_devices_state_back(mode):
    model = accumulator()
    axes = compat.prefix(model, {nnx.Param: None, ...: 0})
    step = compat.pmap(scaled_sum, in_axes=(axes, 0))
    for calls in (1, 2):
        close(step(model, V), 2 * V)
        close(get(model.total), 1 + calls * V)
    assert len(get(model.total).sharding.device_set) == 4


def test_pmap_takes_state_axes_in_legacy_mode():
    model, axes = accumulator(), compat.StateAxes({nnx.Param: None, ...: 0})
    with using("legacy"):
        close(compat.pmap(scaled_sum, in_axes=(axes, 0))(model, V), 2 * V)
    close(get(model.total), 1 + V)


def test_pmap_makes_a_model_on_each_device(mode):
    close(get(compat.pmap(Gain)(V).w), V)


def data_parallel(name, function, mesh):
    """The function over four devices, with the model on all of them."""
    if name == "pmap":
        return compat.pmap(function, in_axes=(None, 0), axis_name="all")
    line = jax.sharding.Mesh(mesh.devices.ravel(), ("all",))
    return compat.shard_map(function, mesh=line, in_specs=(P(), P("all")), out_specs=P("all"))


@pytest.mark.parametrize("name", ["pmap", "shard_map"])
def test_replicated_state_must_be_written_alike_on_every_device(mode, name, mesh):
    def writing(reduce):
        def step(model, x):
            y = model(x)
            put(model.w, reduce(x.sum()))
            return y

        return data_parallel(name, step, mesh)

    model = Meter(2.0)
    with refused(model, match=r"model\.w"):
        writing(lambda x: x)(model, V)
    close(writing(lambda x: jax.lax.pmean(x, "all"))(model, V), 2 * V)
    close([get(model.w), get(model.calls)], [V.mean(), 1])


@pytest.mark.parametrize("outer", [lambda f: f, compat.jit], ids=["eager", "jit"])
def test_shard_map_writes_each_shard_back(mode, mesh, outer):
    model = accumulator()
    specs = compat.prefix(model, {nnx.Param: P(), ...: P("data")})
    step = compat.shard_map(scaled_sum, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))
    close(outer(step)(model, V), 2 * V)
    close(get(model.total), 1 + V)
    assert get(model.total).sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 1)


def test_shard_map_places_unwritten_state_only_in_legacy_mode(mode, mesh):
    model = Gain(V)
    compat.shard_map(lambda m: get(m.w), mesh=mesh, in_specs=P("model"), out_specs=P("model"))(
        model
    )
    close(get(model.w), V)
    assert len(get(model.w).sharding.device_set) == (4 if mode == "legacy" else 1)


def test_shard_map_takes_state_sharding_in_legacy_mode(mesh):
    model, specs = accumulator(), compat.StateSharding({nnx.Param: P(), ...: P("data")})
    step = compat.shard_map(scaled_sum, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))
    with using("legacy"):
        close(compat.jit(step)(model, V), 2 * V)
    close(get(model.total), 1 + V)


@pytest.mark.parametrize("kind", ["mesh", "explicit_mesh"])
def test_a_gradient_through_shard_map_sums_over_the_shards(mode, kind, request):
    mesh = request.getfixturevalue(kind)

    @compat.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(model, x):
        return jax.lax.psum(model(x).sum(), "data")

    with use_mesh(mesh):
        model, x = Meter(), jax.device_put(V, NamedSharding(mesh, P("data")))
        grads = compat.jit(compat.grad(loss, wrt=nnx.Param))(model, x)
    close([get(grads["w"]), get(model.calls)], [V.sum(), 1])


@pytest.mark.parametrize("option", ["check_vma", "check_rep"])
def test_both_names_of_the_replication_check_work(mode, mesh, option):
    def run(check):
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), option: check}
        return compat.jit(compat.shard_map(Gain.__call__, mesh=mesh, **specs))(Gain(), np.ones(4))

    close(run(False), [2.0, 2.0])
    with refused(error=compat.PrefixError):
        run(True)


def test_the_two_names_cannot_disagree(mesh):
    with refused(match="same option"):
        compat.shard_map(
            abs, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=True, check_rep=False
        )


def test_an_option_that_jax_lacks_is_refused(mesh):
    with refused(error=compat.UnsupportedError, match="`check_all`"):
        compat.shard_map(abs, mesh=mesh, in_specs=P(), out_specs=P(), check_all=True)(V)


def per_shard(function, mesh):
    with use_mesh(mesh):
        x = jax.device_put(V, NamedSharding(mesh, P("data")))
        return compat.jit(
            compat.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
        )(x)


@pytest.mark.parametrize("kind", ["mesh", "explicit_mesh"])
def test_a_legacy_backward_rule_can_return_its_zero_updates(kind, request):
    scale = compat.custom_vjp(Gain.__call__, graph=True, graph_updates=True)
    scale.defvjp(lambda m, x: (m(x), None), lambda _, g: (g[0][0], 7 * g[1]))

    def slopes(x):
        of_model, of_x = compat.grad(lambda m, x: scale(m, x).sum(), argnums=(0, 1))(Gain(x), x)
        return get(of_model["w"]) + of_x

    with using("legacy"):
        close(per_shard(slopes, request.getfixturevalue(kind)), np.full(4, 7.0))


def test_a_derivative_that_is_left_out_is_zero_on_each_shard(mode, mesh):
    stop = compat.custom_jvp(jnp.sin)
    stop.defjvp(lambda primals, _: (jnp.sin(*primals), None))

    def slopes(x):
        forward = compat.jvp(Gain.__call__, (Gain(x), x), (None, x))[1]
        (backward,) = compat.vjp(lambda x: (x * x, 3 * x), x)[1]((x, None))
        return forward + backward + compat.jvp(stop, (x,), (x,))[1]

    close(per_shard(slopes, mesh), 3 * V * V)


def test_state_that_comes_to_vary_keeps_its_tangent(mode, mesh):
    shift = compat.custom_jvp(lambda m, x: put(m.w, get(m.w) + x))
    shift.defjvp(lambda primals, _: (shift(*primals), None))

    def shifted(w, x):
        shift(model := Gain(w), x)
        return get(model.w)

    ones = np.ones(2, np.float32)
    close(per_shard(lambda x: compat.jvp(shifted, (ones, x), (ones, x))[1], mesh), np.ones(4))
