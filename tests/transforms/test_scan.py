import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Box, Gain, Meter, Tally, X, close, contents, get, put, refused

import compat
from compat import Carry

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("options", [{}, {"reverse": True, "unroll": 2}], ids=str)
def test_stacked_layers_match_lax_scan(mode, options):
    def layer(h, m):
        put(m.seen, h)
        return h * get(m.w) + 1, h

    stack = Box(w=nnx.Param(X), seen=Tally(np.zeros(3, np.float32)))
    final, ys = compat.scan(layer, **options)(1.0, stack)
    want_final, want_ys = jax.lax.scan(lambda h, w: (h * w + 1, h), 1.0, X, **options)
    close(final, want_final)
    close(ys, want_ys)
    close(get(stack.seen), want_ys)


def test_other_axes_and_a_carry_in_the_middle(mode):
    @compat.scan(in_axes=(1, Carry, None, -1), out_axes=(1, Carry, 0))
    def f(m, total, k, column):
        put(m.w, get(m.w) + column)
        return column * k, total + column, column

    model = Gain(GRID)
    scaled, total, columns = f(model, np.zeros(2, np.float32), 3.0, GRID)
    close(scaled, 3 * GRID)
    close(total, GRID.sum(1))
    close(columns, GRID.T)
    close(get(model.w), 2 * GRID)


def test_carried_module_comes_back_as_itself(mode):
    model = Meter()
    found, ys = compat.scan(lambda m, x: (m, m(x) * get(m.calls)))(model, X)
    close(ys, 2 * X * [1, 2, 3])
    assert found is model and get(model.calls) == 3


@pytest.mark.parametrize("length", [0, 1, 4])
def test_carry_alone_with_a_length(mode, length):
    model = Meter()
    f = compat.scan(lambda c: (c[0], c[0](c[1])), in_axes=Carry, out_axes=Carry, length=length)
    close(f((model, 1.0))[1], 2.0**length)
    assert get(model.calls) == length


def test_broadcast_write_is_seen_by_the_next_step(mode):
    def step(m, x):
        return m(x) * get(m.calls)

    model, twin = Meter(), Meter()
    close(compat.scan(step, in_axes=(None, 0), out_axes=0)(model, X), [step(twin, x) for x in X])
    assert contents(model) == contents(twin)


def test_python_scalar_state_is_promoted_as_in_jax(mode):
    model = Box(total=Tally(0))
    compat.scan(lambda m, x: put(m.total, get(m.total) + x), in_axes=(None, 0), out_axes=0)(
        model, X
    )
    close(get(model.total), X.sum())


def test_modules_built_by_the_steps_are_stacked(mode):
    close(get(compat.scan(lambda x: Gain(2 * x), in_axes=0, out_axes=0)(X).w), 2 * X)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_values_sown_in_scanned_layers_are_stacked():
    def layer(h, m):
        m.sow(nnx.Intermediate, "seen", h)
        return m(h)

    stack = Gain(X)
    compat.scan(layer, out_axes=Carry)(1.0, stack)
    close(get(stack.seen)[0], [1.0, X[0], X[0] * X[1]])


def test_state_axes_give_recurrent_dropout():
    model, twin = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    rows, axes = np.ones((3, 16), np.float32), compat.StateAxes({nnx.RngState: None})
    masks = compat.scan(lambda m, x: m(x), in_axes=(axes, 0), out_axes=0)(model, rows)
    close(masks, np.stack([twin(rows[0])] * 3))


def test_prefix_carries_part_of_a_module(mode):
    model = Meter(X)
    axes = compat.prefix(model, {nnx.Param: 0, Tally: Carry})
    close(compat.scan(lambda m: m(get(m.calls)), in_axes=(axes,), out_axes=0)(model), X * [0, 1, 2])
    assert get(model.calls) == 3


def test_default_arguments_need_no_axis(mode):
    def step(total, x, label="ab", *, scale=3.0):
        return total + x * len(label) * scale

    close(compat.scan(step, out_axes=Carry)(0.0, X), 6 * X.sum())


def test_disable_jit_runs_a_python_loop(mode):
    model = Meter()
    with jax.disable_jit():
        close(compat.scan(lambda m, x: (m, m(float(x))))(model, X)[1], 2 * X)
    assert get(model.calls) == 3


def grow(model, x):
    put(model.w, jnp.ones(2))
    return model, x


@pytest.mark.parametrize(
    ("step", "options", "match"),
    [
        (grow, {}, r"model\.w"),
        (lambda m, x: (m.w, x), {}, "(?i)carry"),
        (lambda m, x: m(x), {}, "out_axes|(?i:carry)"),
        (grow, {"in_axes": (Carry, Carry)}, "multiple Carry"),
        (grow, {"in_axes": ((Carry,), 0)}, "top level"),
        (grow, {"in_axes": (None, 0)}, "Carry"),
        (grow, {"out_axes": 0}, "Carry"),
        (grow, {"out_axes": (Carry, None)}, "out_axes"),
        (grow, {"in_axes": (Carry, None)}, "length"),
        (grow, {"in_axes": (Carry, 1)}, r"\bx\b"),
        (grow, {"length": 2}, "length"),
    ],
)
def test_misuse_is_explained(step, options, match):
    model = Meter()
    error = compat.PrefixError if options else compat.ControlFlowError
    with refused(model, error=error, match=match):
        compat.scan(step, **options)(model, X)


def test_a_subclass_of_state_axes_draws_as_its_base_does():
    class Axes(nnx.StateAxes):
        pass

    def draws(cls):
        step = compat.scan(
            lambda rngs, _: jax.random.uniform(rngs()), in_axes=(cls({...: None}), 0), out_axes=0
        )
        return step(nnx.Rngs(0), X).tolist()

    assert draws(Axes) == draws(nnx.StateAxes)
