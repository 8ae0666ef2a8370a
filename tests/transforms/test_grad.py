import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tied, X, close, get, put, refused

import compat


def with_stat():
    return Box(w=nnx.Param(jnp.asarray(2.0)), s=nnx.BatchStat(jnp.asarray(3.0)))


def product(m):
    return get(m.w) ** 2 * get(m.s)


def test_form_of_the_gradient_follows_the_mode(mode):
    grads = compat.grad(product)(with_stat())
    if mode == "legacy":
        assert isinstance(grads, nnx.State) and list(grads) == ["w"]
    else:
        assert type(grads) is Box and type(grads.s) is nnx.BatchStat
        close(get(grads.s), 4.0)
    close(get(grads.w), 12.0)


@pytest.mark.parametrize(
    ("wrt", "want"),
    [
        (nnx.Param, {"w": 12.0}),
        (nnx.BatchStat, {"s": 4.0}),
        (nnx.PathContains("s"), {"s": 4.0}),
        ((nnx.Param, nnx.BatchStat), {"w": 12.0, "s": 4.0}),
        (nnx.Cache, {}),
    ],
)
def test_wrt_gives_a_state_of_the_matching_variables(mode, wrt, want):
    grads = compat.grad(product, wrt=wrt)(with_stat())
    assert isinstance(grads, nnx.State)
    assert {name: float(get(grads[name])) for name in grads} == want


def test_gradient_has_the_structure_of_flax_state(mode):
    model = nnx.Sequential(Meter(), jnp.tanh, Gain())
    grads = compat.grad(lambda m: m(1.0), wrt=nnx.Param)(model)
    assert jax.tree.structure(grads) == jax.tree.structure(nnx.state(model, nnx.Param))
    close(jax.tree.leaves(grads), jax.grad(lambda w: w[1] * jnp.tanh(w[0]))([2.0, 2.0]))


def test_value_aux_and_several_arguments(mode):
    def loss(m, label, x):
        return m(x).sum(), {"calls": get(m.calls), "size": len(label)}

    model = Meter()
    (value, aux), (for_x, for_m) = compat.value_and_grad(
        loss, argnums=(2, 0), has_aux=True, wrt=nnx.Param
    )(model, "abc", X)
    close(value, 2 * X.sum())
    close(for_x, np.full(3, 2.0))
    close(get(for_m["w"]), X.sum())
    assert aux == {"calls": 1, "size": 3} and get(model.calls) == 1
    assert compat.grad(loss, argnums=-1, has_aux=True)(model, "", X)[1]["calls"] == 2


def test_write_to_a_differentiated_variable_is_kept(mode):
    def loss(m):
        put(m.w, get(m.w) * 3)
        return m(1.0) ** 2

    model = Gain()
    close(get(compat.grad(loss)(model).w), jax.grad(lambda w: (3 * w) ** 2)(2.0))
    close(get(model.w), 6.0)


def test_python_control_flow_on_values_works_as_in_jax(mode):
    close(compat.grad(lambda m, x: m(x) if x > 0 else -x, argnums=1)(Meter(), 1.0), 2.0)


def test_second_derivative(mode):
    model, inner = Meter(), compat.grad(lambda m, x: m(x) ** 3, argnums=1)
    close(compat.grad(inner, argnums=1)(model, 1.0), 48.0)
    assert get(model.calls) == 1


def test_tied_weight_gets_the_sum(graph_mode):
    close(jax.tree.leaves(compat.grad(lambda m: m(1.0), wrt=nnx.Param)(Tied())), [6.0])


def test_integer_state_is_refused_with_remedies_that_work(narrow_mode):
    model = Meter()
    with refused(model, error=TypeError, match=r"(?s)m\.calls.*wrt=.*allow_int"):
        compat.grad(lambda m: m(1.0))(model)
    assert get(compat.grad(lambda m: m(1.0), allow_int=True)(model).calls).dtype == jax.float0


def test_holomorphic(mode):
    close(get(compat.grad(lambda m: m(1) ** 2, holomorphic=True)(Gain(1 + 2j)).w), 2 + 4j)


def test_diff_state(mode):
    f = compat.grad(product, argnums=compat.DiffState(0, nnx.BatchStat))
    if mode == "legacy":
        close(jax.tree.leaves(f(with_stat())), [4.0])
    else:
        with pytest.raises(compat.PrefixError, match=r"(?s)DiffState.*wrt"):
            f(with_stat())


@pytest.mark.parametrize(
    ("options", "match"),
    [({}, "scalar"), ({"has_aux": True}, "aux"), ({"argnums": 2}, "argnums")],
)
def test_misuse_changes_nothing(mode, options, match):
    model = Meter()
    with refused(model, error=TypeError, match=match):
        compat.grad(lambda m: m(X), wrt=nnx.Param, **options)(model)
