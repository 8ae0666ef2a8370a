import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Gain, Meter, X, close, contents, get

import compat

pytestmark = pytest.mark.usefixtures("mode")


def test_backward_pass_repeats_neither_writes_nor_draws():
    def loss(m, x):
        return jnp.sin(m.drop(m.meter(x))).sum()

    model, twin = (Box(meter=Meter(), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0))) for _ in range(2))
    found = compat.grad(compat.remat(loss), argnums=1)(model, X)
    mask = twin.drop(twin.meter(jnp.ones(3)))
    close(found, mask * jnp.cos(mask * X))
    assert contents(model) == contents(twin)


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.everything_saveable])
def test_recomputes_what_jax_recomputes(policy):
    def sines(f):
        return str(jax.make_jaxpr(jax.grad(f))(1.0)).count("sin")

    model = Gain()
    ours = compat.remat(lambda m, x: jnp.sin(jnp.sin(m(x))), policy=policy)
    plain = jax.checkpoint(lambda x: jnp.sin(jnp.sin(2 * x)), policy=policy)
    assert sines(lambda x: ours(model, x)) == sines(plain)


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "training"}])
def test_static_argument(options):
    model, f = Meter(), compat.remat(lambda m, training: m(X) if training else X, **options)
    close(f(model, True), 2 * X)
    close(f(model, training=False), X)
    assert get(model.calls) == 1


@pytest.mark.parametrize("prevent_cse", [True, False])
def test_prevent_cse_is_passed_on(prevent_cse):
    f = compat.remat(lambda m: jnp.sin(m(1.0)), prevent_cse=prevent_cse)
    assert f"prevent_cse={prevent_cse}" in str(compat.make_jaxpr(f)(Gain()))
