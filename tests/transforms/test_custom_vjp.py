import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Gain, Meter, X, close, get, put, refused, using

import compat


def forward(m, x):
    return m(x).sum()


def legacy_rule(x, g):
    (for_model, _), out = g
    return jax.tree.map(lambda _: 10 * out * x.sum(), for_model), 100 * out * x


def jax_rule(x, g):
    return Gain(10 * g * x.sum()), 100 * g * x


def with_rule(rule, **options):
    f = compat.custom_vjp(forward, **options)
    f.defvjp(lambda m, x: (f(m, x), jnp.asarray(x)), rule)
    return f


def rule_for(mode):
    return legacy_rule if mode == "legacy" else jax_rule


@pytest.mark.parametrize("inner", [lambda f: f, compat.jit, compat.remat])
def test_rule_gives_the_gradient(mode, inner):
    f = inner(with_rule(rule_for(mode)))
    value, (for_model, for_x) = compat.value_and_grad(f, argnums=(0, 1))(Gain(), X)
    close(value, 2 * X.sum())
    close(get(for_model.w), 10 * X.sum())
    close(for_x, 100 * X)


def test_write_happens_once_with_or_without_a_gradient(mode):
    def rule(x, g):
        return None, 100 * (g[1] if mode == "legacy" else g) * x

    model, f = Meter(), with_rule(rule)
    close(f(model, x=X), 2 * X.sum())
    close(compat.grad(f, argnums=1)(model, X), 100 * X)
    assert get(model.calls) == 2


def test_rule_of_the_other_mode_is_explained_and_the_remedy_works(mode):
    is_legacy = mode == "legacy"
    rule, model = jax_rule if is_legacy else legacy_rule, Gain()
    with refused(model, error=compat.BackwardRuleError, match=f"graph_updates={not is_legacy}"):
        compat.grad(with_rule(rule))(model, X)
    fixed = with_rule(rule, graph=True, graph_updates=not is_legacy)
    close(get(compat.grad(fixed)(model, X).w), 10 * X.sum())


def test_rule_runs_in_the_mode_of_its_call():
    @jax.jit
    def f(x):
        with using("tree"):
            return with_rule(jax_rule)(Gain(), x)

    close(jax.grad(f)(X), 100 * X)


def test_module_as_residual_and_static_argument(mode):
    def backward(name, m, g):
        return None, len(name) * m(g[1] if mode == "legacy" else g)

    f = compat.custom_vjp(lambda m, name, x: m(x), nondiff_argnums=(1,))
    f.defvjp(lambda m, name, x: (m(x), m), backward)
    close(compat.grad(f, argnums=2)(Gain(), "abc", 1.0), 6.0)


def test_updates_g_holds_the_cotangent_of_written_state(narrow_mode):
    @compat.custom_vjp
    def store(m, x):
        put(m.w, x)

    store.defvjp(
        lambda m, x: (store(m, x), None),
        lambda _, g, updates_g: (None, 10 * get(updates_g[0].w)),
    )

    def loss(m, x):
        store(m, x)
        return m(3.0)

    close(compat.grad(loss, argnums=1)(Gain(), 1.0), 30.0)


def test_diff_state_narrows_what_the_rule_returns():
    def backward(x, g):
        return nnx.state(Gain(10 * g[1] * x.sum())), x

    f = with_rule(backward, nondiff_argnums=(compat.DiffState(0, nnx.Param),))
    close(get(compat.grad(f)(Meter(), X).w), 10 * X.sum())


def test_under_vmap(mode):
    each = compat.vmap(compat.grad(with_rule(rule_for(mode))), in_axes=(None, 0))
    close(get(each(Gain(), np.stack([X, 2 * X])).w), [10 * X.sum(), 20 * X.sum()])


def test_missing_or_malformed_rules_are_explained(mode):
    with pytest.raises(compat.BackwardRuleError, match="defvjp"):
        compat.custom_vjp(forward)(Gain(), X)
    with pytest.raises(compat.BackwardRuleError, match="tuple of 2"):
        compat.grad(with_rule(lambda x, g: (x,)))(Gain(), X)
    f = compat.custom_vjp(forward)
    f.defvjp(forward, rule_for(mode))
    with pytest.raises(compat.BackwardRuleError, match="residuals"):
        compat.grad(f)(Gain(), X)
