import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Box, Gain, Meter, X, close, contents, get, put, refused

import compat

pytestmark = pytest.mark.usefixtures("mode")


def test_layers_match_eager_over_several_calls():
    def make():
        return nnx.Sequential(
            nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        )

    model, twin, f, batch = make(), make(), compat.jit(lambda m, x: m(x)), np.stack([X, X**2])
    for switch in ("train", "train", "eval"):
        getattr(model, switch)()
        getattr(twin, switch)()
        close(f(model, batch), twin(batch))
        close(get(model.layers[0].var), get(twin.layers[0].var))
    assert contents(model.layers[1]) == contents(twin.layers[1])


def test_traces_again_only_for_new_shapes_or_after_clear_cache():
    shapes = []

    @compat.jit
    def f(m, x):
        shapes.append(x.shape)
        return m(x)

    for x in (X, X, X[:2], X):
        f(Gain(), x)
    assert shapes == [(3,), (2,)]
    f.clear_cache()
    f(Gain(), X)
    assert len(shapes) == 3


def test_write_may_change_shape_and_type():
    model = Box(v=nnx.Variable(jnp.array(1)))
    compat.jit(lambda m: put(m.v, get(m.v) * X))(model)
    close(get(model.v), X)


def test_module_built_inside_is_usable_outside():
    model = compat.jit(lambda w: Meter(w))(3.0)
    close(model(X), 3 * X)
    assert get(model.calls) == 1


@pytest.mark.filterwarnings("ignore:Variable hooks")
def test_hooks_run_as_often_as_in_python():
    class Doubling(nnx.Variable):
        def on_set_value(self, value):
            return value * 2

    def f(m):
        put(m.v, get(m.v) + 1)

    model, twin = Box(v=Doubling(X)), Box(v=Doubling(X))
    compat.jit(f)(model)
    f(twin)
    close(get(model.v), get(twin.v))


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnums": (1,)}, {"static_argnames": "name"}]
)
def test_static_argument_by_position_or_name(options):
    traces = []

    @compat.jit(**options)
    def f(m, name):
        traces.append(name)
        return m(len(name))

    close(f(Gain(), "ab"), 4.0)
    close(f(Gain(), "ab"), 4.0)
    close(f(Gain(), name="abc"), 6.0)
    assert traces == ["ab", "abc"]


def test_negative_static_argnum():
    close(compat.jit(lambda m, name: m(len(name)), static_argnums=-1)(Gain(), "ab"), 4.0)


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 5},
        {"static_argnames": "missing"},
        {"donate_argnums": 5},
        {"static_argnums": 0, "donate_argnums": 0},
        {"no_such_option": True},
    ],
    ids=str,
)
def test_options_that_jax_refuses_are_refused(options):
    for jit in (jax.jit, compat.jit):
        with pytest.raises((ValueError, TypeError)):
            jit(lambda x: x, **options)(1.0)


def test_unhashable_static_argument_is_named():
    with pytest.raises(ValueError, match="sizes"):
        compat.jit(lambda sizes: len(sizes), static_argnums=0)([1])


def test_jax_options_are_passed_on():
    def inputs(**options):
        return compat.jit(lambda m, x: x + 1, **options).lower(Gain(), X).as_text().count("%arg1")

    assert inputs(keep_unused=True) and not inputs()


def test_name_and_signature_are_the_users():
    def train_step(model: Gain, x, *, rate=0.1):
        """Takes a step."""
        return model(x)

    f = compat.jit(train_step)
    assert (f.__name__, f.__doc__) == ("train_step", "Takes a step.")
    assert inspect.signature(f) == inspect.signature(train_step)
    assert "jit_train_step" in f.lower(Gain(), X).as_text()


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": "m"}])
@pytest.mark.parametrize("by_name", [False, True])
def test_donation_takes_only_what_changed(options, by_name):
    f = compat.jit(lambda m: m(X), **options)
    model = Meter(X)
    weight, calls = get(model.w), get(model.calls)
    close(f(m=model) if by_name else f(model), X * X)
    assert calls.is_deleted() and get(model.calls) == 1
    close(get(model.w), X)
    close(weight, X)


def test_donated_plain_array_is_consumed():
    x = jnp.array(X)
    close(compat.jit(lambda m, x: m(x), donate_argnums=1)(Gain(), x), 2 * X)
    assert x.is_deleted()


@pytest.mark.parametrize("donated", [(0, 1), (0,)])
@pytest.mark.parametrize("writes_both", [True, False])
def test_donating_a_model_with_its_clone(donated, writes_both):
    online = Gain(X)
    target = nnx.clone(online)

    @compat.jit(donate_argnums=donated)
    def step(online, target):
        put(online.w, get(online.w) + get(target.w))
        if writes_both:
            put(target.w, -get(target.w))

    step(online, target)
    close(get(online.w), 2 * X)
    close(get(target.w), -X if writes_both else X)


def test_refused_call_donates_nothing():
    model = Meter()
    with refused(model, error=TypeError):
        compat.jit(lambda m, x: m(x), donate_argnums=0)(model, "text")


class Scaler(Meter):
    @compat.jit
    def forward(self, x):
        return self(x)

    @functools.partial(compat.jit, static_argnums=1)
    def repeat(self, times):
        return self(jnp.ones(times))

    @staticmethod
    @compat.jit
    def double(x):
        return 2 * x


def test_methods():
    first, second = Scaler(2.0), Scaler(3.0)
    close(first.forward(X), 2 * X)
    close(Scaler.forward(second, x=X), 3 * X)
    close(second.repeat(2), [3.0, 3.0])
    close(first.double(X), 2 * X)
    assert (get(first.calls), get(second.calls)) == (1, 2)


def test_argument_numbers_of_a_bound_method_do_not_count_self():
    class Named(Meter):
        def run(self, name, x):
            return self(x) * len(name)

    close(compat.jit(Named().run, static_argnums=0)("abc", X), 6 * X)


def test_disable_jit_keeps_writes():
    model = Meter()
    with jax.disable_jit():
        close(compat.jit(lambda m, x: m(x) if x[0] > 0 else x)(model, X), 2 * X)
    assert get(model.calls) == 1
