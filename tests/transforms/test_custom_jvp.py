import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tally, X, close, get, put, refused

import compat


def doubled_slope():
    function = compat.custom_jvp(lambda m, x: m(x))

    @function.defjvp
    def rule(primals, tangents):
        (m, x), (dm, dx) = primals, tangents
        return function(m, x), 2 * (get(dm.w) * x + get(m.w) * dx)

    return function


@pytest.mark.parametrize("inner", [lambda f: f, compat.jit, compat.remat])
def test_the_rule_gives_the_gradient_and_state_is_written_once(inner, mode):
    model, function = Meter(3.0), inner(doubled_slope())
    of_model, of_x = compat.grad(lambda m, x: function(m, x).sum(), argnums=(0, 1), wrt=nnx.Param)(
        model, X
    )
    close(get(of_model["w"]), 2 * X.sum())
    close(of_x, jnp.full(3, 6.0))
    assert get(model.calls) == 1


def test_it_serves_forward_mode_and_second_derivatives(mode):
    function = doubled_slope()
    close(compat.jvp(function, (Gain(3.0), X), (None, X))[1], 6 * X)
    plain = jax.custom_jvp(lambda w, x: w * x)
    plain.defjvp(lambda p, t: (plain(*p), 2 * (t[0] * p[1] + p[0] * t[1])))
    found = compat.hessian(lambda m: function(m, 1.5) ** 2, wrt=nnx.Param)(Gain(3.0))
    close(jax.tree.leaves(found)[0], jax.hessian(lambda w: plain(w, 1.5) ** 2)(3.0))


def test_static_arguments_come_first_and_keywords_are_resolved():
    power = compat.custom_jvp(lambda x, n=2: x**n, nondiff_argnames="n")
    power.defjvp(lambda n, primals, tangents: (power(*primals, n), n * tangents[0]))
    assert compat.grad(lambda x: power(x, n=5))(2.0) == 5
    assert compat.grad(power)(2.0) == 2


@pytest.mark.parametrize("writes_tangent", [False, True])
def test_written_state_has_the_tangent_that_the_rule_writes(writes_tangent, mode):
    @compat.custom_jvp
    def keep(box, x):
        put(box.last, x)

    @keep.defjvp
    def rule(primals, tangents):
        if writes_tangent:
            put(tangents[0].last, 7 * tangents[1])
        return keep(*primals), None

    def loss(box, x):
        keep(box, x)
        return get(box.last)

    box = Box(last=Tally(jnp.array(0.0)))
    assert compat.grad(loss, argnums=1)(box, 2.0) == 7 * writes_tangent
    assert get(box.last) == 2


def test_a_method_takes_its_terms_and_its_own_rule(mode):
    model = Meter(3.0)
    function = compat.custom_jvp(model)
    function.defjvps(lambda dx, y, x: 5 * dx)
    assert compat.grad(function)(1.0) == 5
    assert get(model.calls) == 1


def test_symbolic_zeros_reach_the_rule():
    seen = []
    function = compat.custom_jvp(lambda m, x: m(x))

    def rule(primals, tangents):
        seen.append(type(get(tangents[0].w)))
        return function(*primals), tangents[1]

    function.defjvp(rule, symbolic_zeros=True)
    assert compat.grad(function, argnums=1)(Gain(), 1.0) == 1
    assert seen == [jax.custom_derivatives.SymbolicZero]


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (None, compat.BackwardRuleError, "no rule yet"),
        (lambda p, t: p[0](p[1]), compat.BackwardRuleError, "must return a pair"),
        (lambda p, t: (p[0](p[1]), jnp.ones(2)), compat.ArgumentError, r"`result` is float32\[2\]"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(rule, error, message):
    model, function = Meter(), compat.custom_jvp(lambda m, x: m(x))
    if rule:
        function.defjvp(rule)
    with refused(model, error=error, match=message):
        compat.grad(function, argnums=1)(model, 1.0)


def test_a_weight_that_is_rounded_in_place_keeps_its_tangent(mode):
    quantize = compat.custom_jvp(lambda box: put(box.w, jnp.round(get(box.w))))
    quantize.defjvp(lambda primals, tangents: (quantize(*primals), None))

    def loss(box):
        quantize(box)
        return get(box.w) ** 2

    assert get(compat.grad(loss, wrt=nnx.Param)(Box(w=nnx.Param(jnp.array(2.7))))["w"]) == 6
