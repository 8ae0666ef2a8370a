"""Eager control flow finds its compiled program again, and never another one."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P
from safety.crossings import CONTROL_FLOW, CROSSINGS, ONE
from support import Box, Gain, Meter, X, close, get, line_mesh

import compat
from compat._transforms._shared.control_flow import programs

FLOWS = {name: CROSSINGS[name] for name in ("scan", *CONTROL_FLOW)}
FLOWS["map"] = lambda f: lambda m, x: np.asarray(compat.map(lambda x: f(Gain(), x), x[None]))[0]
each_flow = pytest.mark.parametrize("wrap", FLOWS.values(), ids=FLOWS)


def branch(f, *operands):
    return compat.cond(True, f, f, *operands)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


@each_flow
def test_new_functions_with_new_constants_compile_once(wrap, compilations):
    policy, scales = jax.checkpoint_policies.save_only_these_names("y"), list(jnp.arange(3.0))
    for turn, scale in enumerate(scales):
        model, held = Meter(), Gain(scale)
        compilations.clear()

        def f(m, x, held=held):
            y = jax.nn.relu(m(x)) + jnp.searchsorted(jnp.full(2, 9.0), x)
            return held(jax.checkpoint(doubled, policy=policy)(y))

        result = wrap(f)(model, ONE)
        assert turn == 0 or not compilations
        close(result, 4 * ONE * turn)


def test_a_transformer_layer_with_dropout_compiles_once(compilations, mode):
    def make():
        rngs = nnx.Rngs(0)
        attention = nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs)
        return nnx.Sequential(attention, nnx.LayerNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, twin, x = make(), make(), jnp.arange(6.0).reshape(3, 2)
    for turn in range(3):
        compilations.clear()
        y = branch(lambda m, x: m(x), model, x)
        assert turn == 0 or not compilations
        np.testing.assert_allclose(y, twin(x), atol=1e-4)


@pytest.mark.parametrize("outer", [jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_it_compiles_once_under_an_eager_transform(outer, compilations):
    for _ in range(2):
        compilations.clear()
        result = outer(lambda x: branch(lambda x: jnp.sin(x) * x, x))(ONE)
    assert not compilations
    close(result, outer(lambda x: jnp.sin(x) * x)(ONE))


@pytest.mark.parametrize("step", [jax.nn.relu, lambda x: jax.debug.callback(int, x) or x])
def test_a_stored_scan_traces_and_compiles_once_for_each_length(step, compilations):
    runs = []
    total = compat.scan(lambda total, x: runs.append(1) or (total + step(x), x))
    for turn in range(2):
        compilations.clear()
        totals = [total(np.float32(0), np.ones(n, np.float32))[0] for n in (2, 3)]
        assert not (turn and compilations)
        close(totals, [2, 3])
    assert len(runs) == 1


def test_a_custom_rule_is_the_current_one():
    for slope in (1.0, 2.0):
        f = jax.custom_jvp(lambda x: x)
        f.defjvp(lambda xs, ts, slope=slope: (xs[0], slope * ts[0]))
        close(branch(f, ONE), ONE)
        close(jax.grad(lambda x, f=f: branch(f, x))(ONE), slope)


def test_a_callback_is_the_current_one():
    for seen in ([], []):
        branch(lambda x, seen=seen: jax.debug.callback(seen.append, x), ONE)
        jax.effects_barrier()
        assert seen == [ONE]
    for factor in (2, 3):
        like = jax.ShapeDtypeStruct((), np.float32)
        f = lambda x, k=factor, like=like: jax.pure_callback(lambda x: x * np.float32(k), like, x)  # noqa: E731
        close(branch(f, ONE), ONE * factor)


def test_a_literal_that_is_edited_later_does_not_change_a_kept_program():
    literal = np.array(7.25, np.float32)
    branch(lambda x: jax.lax.mul(x, literal), jnp.asarray(ONE))
    literal[...] = 0
    elsewhere = jax.device_put(ONE, jax.devices()[1])  # so that the kept jaxpr is compiled again
    close(branch(lambda x: jax.lax.mul(x, np.array(7.25, np.float32)), elsewhere), 7.25 * ONE)


def test_the_result_lies_where_jax_puts_it():
    mesh, x = line_mesh(), jnp.arange(8.0)
    for placed in (x, jax.device_put(x, jax.devices()[2])):
        assert branch(jnp.sin, placed).sharding == placed.sharding
    for spec in (P(), P("all")):
        sharding = NamedSharding(mesh, spec)
        y = branch(lambda x, s=sharding: jax.lax.with_sharding_constraint(x, s), x)
        assert y.sharding.is_equivalent_to(sharding, 1)


def test_jaxs_settings_count():
    def draw(key):
        return jax.random.bits(key, (4,))

    key = jax.random.key(0)
    for is_on in (True, False, True):
        with jax.threefry_partitionable(is_on):
            close(branch(draw, key), draw(key))
    branch(jnp.log, -X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        branch(jnp.log, -X)


USES = {
    "plainly": lambda m, x: m(x),
    "in a jit": lambda m, x: jax.jit(lambda x: m(x))(x),
    "in a rule": lambda m, x: jax.custom_jvp.defjvps(f := jax.custom_jvp(jnp.sin), m) or f(x),
    "in a callback": lambda m, x: jax.debug.callback(lambda x: m and None, x) or x,
}


@pytest.mark.parametrize(("use", "flow"), list(zip(USES, FLOWS, strict=False)))
def test_a_dropped_model_is_freed(use, flow):
    use, wrap = USES[use], FLOWS[flow]
    if not _is_freed(_only_traced_by_jax, use):
        pytest.skip("this JAX keeps the body of a loop")
    assert _is_freed(wrap, use)


def _only_traced_by_jax(f):
    return lambda m, x: jax.eval_shape(lambda: jax.lax.map(lambda x: f(m, x), x[None]))


def _is_freed(wrap, use):
    model = Gain(jnp.ones(3) * 3)
    weight = weakref.ref(get(model.w))

    def f(_, x):
        return use(model, x * jnp.ones(3)).sum()

    jax.block_until_ready(wrap(f)(Box(), ONE))
    model = None
    gc.collect(), gc.collect()  # the first frees the keys of JAX's weak caches
    return weight() is None


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    monkeypatch.setattr(type(programs._programs), "LIMIT", 2)
    for k in range(4):
        close(branch(lambda x, k=k: x + k, ONE), ONE + k)
    assert len(programs._programs) == 2
