"""A rule runs in place of its function, so it must make the function's changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from legacy import require_flax_transforms
from support import Box, Tally, get, needs_refs, put, refused, using

import compat

ORDERS = {
    "rule only": lambda f: compat.grad(f, argnums=1),
    "rule first": lambda f: compat.jit(compat.grad(f, argnums=1)),
    "function first": lambda f: compat.grad(compat.jit(f), argnums=1),
}
each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
eager = ORDERS["rule only"]
ONE = jnp.ones(())


@pytest.fixture(params=["custom_vjp", "custom_jvp"])
def ruled(request):
    """Gives a function of `(model, x)` the slope 7, by a rule that runs `stand_in`."""

    def make(function, stand_in):
        f = getattr(compat, request.param)(function)
        if request.param == "custom_jvp":
            f.defjvp(lambda primals, tangents: (stand_in(*primals), 7 * tangents[1]))
        else:
            f.defvjp(
                lambda m, x: (stand_in(m, x), None),
                lambda _, g: (None, 7 * (g[1] if isinstance(g, tuple) else g)),
            )
        return f

    return make


def counter(**options):
    return Box(calls=Tally(jnp.zeros(()), **options), w=nnx.Param(ONE))


def counted(model, x):
    put(model.calls, get(model.calls) + 1)
    return 2 * x


def uncounted(model, x):
    return 2 * x


@each_order
def test_a_lost_write_is_refused_and_the_remedy_works(ruled, order, mode):
    model = counter()
    with refused(model, error=compat.BackwardRuleError, match=r"`model\.calls` was written"):
        order(ruled(counted, uncounted))(model, ONE)
    assert order(ruled(counted, counted))(model, ONE) == 7
    assert get(model.calls) == 1


@each_order
@pytest.mark.parametrize("other", [None, "eval"], ids=["no edit", "another edit"])
def test_a_lost_edit_is_refused(ruled, order, other):
    def setting(phase):
        def function(model, x):
            model.phase = phase
            return 2 * x

        return function

    model = Box(phase=None)
    with using("legacy"):
        with refused(model, error=compat.BackwardRuleError, match=r"model\.phase"):
            order(ruled(setting("train"), setting(other)))(model, ONE)
        assert order(ruled(setting("train"), setting("train")))(model, ONE) == 7
    assert model.phase == "train"


@needs_refs
@pytest.mark.parametrize("order", ["rule only", "rule first"])
def test_a_write_to_a_ref_is_neither_lost_nor_repeated(ruled, order):
    def bump(model, x):
        model.calls[...] += 1
        return 2 * x

    model = counter(ref=True)
    with pytest.raises(compat.BackwardRuleError, match=r"model\.calls"):
        ORDERS[order](ruled(bump, uncounted))(model, ONE)
    assert ORDERS[order](ruled(bump, bump))(model, ONE) == 7
    assert model.calls[...] == 1


def test_a_lost_write_to_a_captured_module_is_refused(ruled):
    outside = counter()
    with refused(outside, error=compat.CapturedWriteError):
        eager(ruled(lambda model, x: counted(outside, x), uncounted))(counter(), ONE)


@pytest.mark.parametrize("check", [lambda x: True, lambda x: x > 0, np.asarray])
def test_effects_happen_once_even_if_the_function_needs_values(ruled, check):
    heard, model = [], counter()

    def function(model, x):
        jax.debug.callback(heard.append, x)
        return counted(model, x) if check(x) else x

    assert eager(ruled(function, function))(model, ONE) == 7
    jax.effects_barrier()
    assert len(heard) == get(model.calls) == 1


def test_a_function_that_needs_values_is_checked_against_a_rule_that_does_not(ruled):
    def function(model, x):
        return counted(model, x) if x > 0 else x

    model = counter()
    with refused(model, error=compat.BackwardRuleError, match=r"model\.calls"):
        eager(ruled(function, uncounted))(model, ONE)
    assert eager(ruled(function, uncounted))(model, -ONE) == 7
    assert eager(ruled(function, counted))(model, ONE) == 7
    assert get(model.calls) == 1


@pytest.mark.parametrize("order", ["rule only", "rule first"])
def test_a_function_that_can_be_neither_traced_nor_run_is_not_trusted(ruled, order):
    def function(model, x):
        jax.debug.callback(lambda _: None, x)
        return counted(model, x) if x > 0 else x

    with refused(model := counter(), error=compat.BackwardRuleError, match="TracerBool"):
        ORDERS[order](ruled(function, uncounted))(model, ONE)
    assert eager(ruled(function, lambda m, x: function(m, x) if x < 9 else x))(model, ONE) == 7
    assert get(model.calls) == 1


def test_the_remedies_for_numpy_code_under_jit_work(ruled):
    def in_numpy(_, x):
        return 2 * np.asarray(x)

    def called_back(_, x):
        return jax.pure_callback(lambda x: 2 * np.asarray(x), x, x)

    jitted = ORDERS["rule first"]
    with pytest.raises(compat.BackwardRuleError, match="pure_callback"):
        jitted(ruled(in_numpy, uncounted))(counter(), ONE)
    assert jitted(ruled(called_back, uncounted))(counter(), ONE) == 7
    assert jitted(ruled(in_numpy, uncounted))(ONE, ONE) == 7


@pytest.mark.parametrize("check", [lambda x: True, lambda x: x > 0])
def test_writing_the_array_that_is_already_there_is_no_fault(ruled, check):
    def reset(model, x):
        put(model.w, ONE)
        return 2 * x

    assert eager(ruled(reset, lambda m, x: reset(m, x) if check(x) else x))(counter(), ONE) == 7


def test_a_function_without_state_is_not_traced(ruled):
    assert eager(ruled(lambda _, x: pytest.fail("traced"), uncounted))(ONE, ONE) == 7


@pytest.mark.parametrize("order", ["rule only", "rule first"])
def test_a_write_is_not_lost_where_both_need_values(ruled, order):
    def before(model, x):
        return np.asarray(counted(model, x))

    def after(model, x):
        return counted(model, x) if x > 0 else x

    function, stand_in = (before, uncounted)
    if order == "rule only":
        function, stand_in = after, lambda model, x: 2 * x if x > 0 else x
    with refused(model := counter(), error=compat.BackwardRuleError, match=r"model\.calls"):
        ORDERS[order](ruled(function, stand_in))(model, ONE)


@each_order
@pytest.mark.parametrize("name", ["jit", "remat"])
def test_what_flaxs_transforms_only_read_is_no_write(ruled, order, name):
    require_flax_transforms()
    assert order(ruled(getattr(nnx, name)(uncounted), uncounted))(counter(), ONE) == 7
