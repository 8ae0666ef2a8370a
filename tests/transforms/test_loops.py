import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Box, Gain, Meter, Tally, Tied, X, close, get, put, refused

import compat


def double(_, carry):
    return carry[0], carry[0](carry[1])


def counted_while(start, stop, body, initial):
    def step(carry):
        return carry[0] + 1, body(*carry)

    return compat.while_loop(lambda carry: carry[0] < stop, step, (start, initial))[1]


@pytest.fixture(params=[compat.fori_loop, counted_while], ids=["fori", "while"])
def loop(request):
    return request.param


@pytest.mark.parametrize("steps", [0, 3])
def test_matches_a_python_loop(mode, loop, steps):
    model = Meter()
    found, y = loop(0, steps, double, (model, X))
    close(y, X * 2**steps)
    assert found is model and get(model.calls) == steps


def test_index_and_traced_bounds(mode, loop):
    def add(index, m):
        put(m.total, get(m.total) + index)
        return m

    model = Box(total=Tally(jnp.array(0)))
    compat.jit(lambda m, stop: loop(2, stop, add, m) and None)(model, 5)
    assert get(model.total) == 2 + 3 + 4


def test_predicate_sees_the_bodys_writes(mode):
    model = Meter()
    compat.while_loop(lambda c: get(c[0].calls) < 4, lambda c: double(0, c), (model, X))
    assert get(model.calls) == 4


def test_shared_variable_stays_shared(graph_mode, loop):
    def step(_, m):
        put(m.a.w, get(m.a.w) + get(m.b.w))
        return m

    model = Tied(1.0)
    loop(0, 3, step, model)
    assert model.a.w is model.b.w and get(model.b.w) == 8


def test_carried_arrays_may_swap_places(mode, loop):
    close(loop(0, 3, lambda _, c: (c[1], c[0]), (X, -X)), (-X, X))


def test_values_may_swap_between_variables(mode, loop):
    def swap(_, pair):
        first, second = (get(m.w) for m in pair)
        put(pair[0].w, second)
        put(pair[1].w, first)
        return pair

    pair = Gain(1.0), Gain(5.0)
    loop(0, 3, swap, pair)
    close([get(m.w) for m in pair], [5.0, 1.0])


def test_python_scalar_carry_is_promoted_as_in_jax(mode, loop):
    def body(_, total):
        return total + np.float32(0.5)

    close(loop(0, 3, body, 0), jax.lax.fori_loop(0, 3, body, 0))


def test_each_function_runs_once_in_a_call(mode):
    log = []

    def test(carry):
        log.append("test")
        return carry[1] < 3

    def body(*args):
        log.append("body")
        args[-1][0](1.0)
        return args[-1][0], args[-1][1] + 1

    compat.while_loop(test, body, (Meter(), np.int32(0)))
    compat.fori_loop(0, 3, body, (Meter(), np.int32(0)))
    assert log == ["test", "body", "body"]


def test_unrolled_loop_is_differentiable(mode):
    f = compat.grad(lambda m: compat.fori_loop(0, 3, double, (m, 1.0), unroll=2)[1])
    close(get(f(Gain()).w), 12.0)


def grow(_, m):
    put(m.w, jnp.ones(2))
    return m


@pytest.mark.parametrize(
    ("body", "match"),
    [(grow, r"\.w"), (lambda _, m: None, "(?i)carry"), (lambda _, m: (m, m), "(?i)carry|alias")],
    ids=["shape", "nothing", "structure"],
)
def test_body_must_return_what_it_was_given(mode, loop, body, match):
    model = Meter()
    with refused(model, error=compat.ControlFlowError, match=match):
        loop(0, 2, body, model)


def test_disable_jit(mode, loop):
    model = Meter()
    with jax.disable_jit():
        close(loop(0, 3, double, (model, X))[1], 8 * X)
        close(loop(0, 0, double, (model, X))[1], X)
    assert get(model.calls) == 3
