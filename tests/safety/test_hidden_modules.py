"""Modules that reach the function through the callable or a closure."""

import functools
import warnings

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import CACHED, GRAPH, ONE, PER_DEVICE, across, call, in_modes, shard_map
from support import Box, Gain, Meter, X, close, get, put, refused

import compat

RUNS = {
    "jit": lambda f: compat.jit(f)(ONE),
    "remat": lambda f: compat.remat(f)(ONE),
    "vmap": lambda f: compat.vmap(f)(ONE[None]).reshape(()),
    "pmap": lambda f: compat.pmap(f)(np.full(4, ONE))[-1],
    "shard_map": lambda f: shard_map(f)(ONE),
    "scan": lambda f: compat.scan(f, in_axes=0, out_axes=0)(ONE[None]).reshape(()),
    "grad": lambda f: compat.value_and_grad(f)(ONE)[0],
    "vjp": lambda f: compat.vjp(f, ONE)[0],
    "jvp": lambda f: compat.jvp(f, (ONE,), (ONE,))[0],
    "cond": lambda f: compat.cond(True, f, jnp.negative, ONE),
    "switch": lambda f: compat.switch(1, [jnp.negative, f], ONE),
    "while_loop": lambda f: compat.while_loop(lambda x: x < 2, f, ONE),
    "checkify": lambda f: compat.checkify(f)(ONE)[1],
}
CALLABLES = {
    "module": lambda m: m,
    "method": lambda m: m.__call__,
    "partial": lambda m: functools.partial(call, m),
    "keyword": lambda m: functools.partial(lambda x, *, model: model(x), model=m),
}
SHARED = Gain()


@pytest.mark.parametrize("form", CALLABLES)
@pytest.mark.parametrize("name", RUNS)
@in_modes()
def test_callable_that_holds_a_module_is_lifted(name, form):
    model = Meter()
    function = CALLABLES[form](model)
    close(RUNS[name](function), 2 * ONE)
    put(model.w, jnp.asarray(3.0))
    close(RUNS[name](function), 3 * ONE)
    assert get(model.calls) == 2


def test_fori_loop_lifts_its_body(mode):
    model = Meter()
    close(compat.fori_loop(0, 3, functools.partial(lambda m, _, x: m(x), model), ONE), 8 * ONE)
    assert get(model.calls) == 3


@across()
def test_write_to_a_closure_names_the_variable_and_the_remedy(wrap):
    counter = Meter()
    with refused(
        counter, error=compat.CapturedWriteError, match=r"(?s)counter.*argument"
    ) as caught:
        wrap(lambda m, x: counter(x))(Box(), ONE)
    assert isinstance(caught.value, flax.errors.TraceContextError)


CAPTURED_WRITES = {
    "set": lambda m: setattr(m, "extra", 1),
    "delete": lambda m: delattr(m, "w"),
    "append": lambda m: m.sizes.append(2),
    "update": lambda m: nnx.update(m, nnx.state(Gain(5.0))),
    "draw": lambda m: m.rngs.default(),
    "eval": lambda m: m.eval(),
    "nested": lambda m: compat.jit(lambda m: put(m.w, get(m.w) + 1))(m),
}


@across("jit", "vmap", "grad", "cond", *PER_DEVICE)
@pytest.mark.parametrize("write", CAPTURED_WRITES)
def test_every_kind_of_captured_write_is_refused(wrap, write):
    held = Box(w=nnx.Param(jnp.asarray(2.0)), sizes=[1], rngs=nnx.Rngs(0), drop=nnx.Dropout(0.5))

    def f(_, x):
        CAPTURED_WRITES[write](held)
        return x

    with refused(held, error=flax.errors.TraceContextError, match="held"):
        wrap(f)(Box(), ONE)


@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
@across(*CACHED, "scan_carry", "shard_map")
@pytest.mark.parametrize("is_passed_too", [False, True])
def test_closure_is_never_stale(wrap, is_passed_too):
    held = Gain(1.0)
    argument = held if is_passed_too else Gain(1.0)
    f = wrap(lambda m, x: held(m(x)))
    close(f(argument, ONE), ONE)
    put(held.w, jnp.asarray(5.0))
    close(f(argument, ONE), held(argument(ONE)))


@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
def test_rebound_cell_static_attribute_and_global_are_seen(mode, monkeypatch):
    held = Box(k=1.0)
    f = compat.jit(lambda x: SHARED(x) * held.k)
    close(f(X), 2 * X)
    held.k = 2.0
    close(f(X), 4 * X)
    held = Box(k=3.0)
    close(f(X), 6 * X)
    monkeypatch.setitem(globals(), "SHARED", Gain(1.0))
    close(f(X), 3 * X)


def test_changed_closure_warns_once_and_traces_only_on_change(mode):
    held, traces = Gain(), []

    @compat.jit
    def f(x):
        traces.append(1)
        return held(x)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for w in (1.0, 2.0, 3.0):
            put(held.w, jnp.asarray(w))
            close(f(X), w * X)
            close(f(X), w * X)
    (warning,) = [w for w in caught if w.category is compat.CaptureWarning]
    assert "held" in str(warning.message)
    assert warning.filename == __file__
    assert len(traces) == 3


@across()
def test_closure_does_not_miss_a_write_through_the_argument(wrap):
    model = Meter()

    def f(m, x):
        return m(x) + get(model.calls)

    with refused(model, error=compat.CaptureError, match="model"):
        wrap(f)(model, ONE)


def with_stored_method():
    model = Meter()
    model.run = model.__call__
    return model


@across(modes=GRAPH)  # the method closes a cycle
def test_stored_bound_method_writes_to_its_module(wrap):
    model = with_stored_method()
    close(wrap(lambda m, x: m.run(x))(model, ONE), 2 * ONE)
    assert get(model.calls) == 1
    assert model.run.__self__ is model


@in_modes(GRAPH)  # the method closes a cycle
def test_stored_bound_method_gets_its_gradient():
    grads = compat.grad(lambda m: m.run(3.0), wrt=nnx.Param)(with_stored_method())
    close(get(grads["w"]), 3.0)


def test_stored_lambda_is_refused_rather_than_given_a_zero_gradient(mode):
    model = Gain()
    model.run = lambda x: model(x)
    with refused(model, error=compat.CaptureError, match="method"):
        compat.grad(lambda m: m.run(3.0), wrt=nnx.Param)(model)


def test_lifted_module_is_not_differentiated(mode):
    close(compat.grad(Gain(3.0))(ONE), jax.grad(lambda x: 3 * x)(ONE))


@across("jit", "grad", "cond", "scan", *PER_DEVICE)
def test_module_inside_a_plain_object_is_not_lost(wrap):
    class Holder:
        def __init__(self):
            self.meter = Meter()

    holder = Holder()
    with refused(holder.meter, error=compat.CapturedWriteError):
        wrap(lambda m, x: m.holder.meter(x))(Box(holder=holder), ONE)


HOLDERS = {
    "default": lambda m: compat.jit(lambda x, m=m: m(x)),
    "variable": lambda m: (lambda w: compat.jit(lambda x: get(w) * x))(m.w),
    "list": lambda m: (lambda layers: compat.jit(lambda x: layers[0](x)))([m]),
    "our_transform": lambda m: compat.jit(compat.remat(lambda x: m(x))),
    "jax_transform": lambda m: compat.jit(jax.grad(lambda x: m(x) * x / 2)),
    "jax_transform_of_method": lambda m: compat.jit(jax.named_call(m.__call__)),
    "tree_partial": lambda m: compat.jit(jax.tree_util.Partial(call, m)),
    "static_module": lambda m: functools.partial(compat.jit(call, static_argnums=0), m),
    "static_method": lambda m: functools.partial(compat.jit(call, static_argnums=0), m.__call__),
    "static_lambda": lambda m: functools.partial(
        compat.jit(call, static_argnums=0), lambda x: m(x)
    ),
}


@pytest.mark.filterwarnings("ignore::compat.CaptureWarning")
@pytest.mark.parametrize("holder", HOLDERS)
def test_new_weights_are_seen_however_the_module_is_held(holder, mode):
    model = Gain(1.0)
    f = HOLDERS[holder](model)
    close(f(ONE), ONE)
    put(model.w, jnp.asarray(4.0))
    close(f(ONE), 4 * ONE)


STORED = {
    "partial": lambda m: functools.partial(call, m),
    "jit": compat.jit,
    "remat": lambda m: compat.remat(m.__call__),
    "jax_checkpoint": lambda m: jax.checkpoint(m.__call__),
    "jax_vmap": lambda m: jax.vmap(m),
}


def gradient_through(stored):
    layer = Gain()
    model = Box(layer=layer, run=STORED[stored](layer))
    return compat.grad(lambda m: m.run(X).sum(), wrt=nnx.Param)(model)


@pytest.mark.parametrize("stored", ["partial", "jit", "remat"])
def test_stored_wrapper_of_a_layer_is_a_second_path_to_it(stored, mode):
    if mode == "tree":
        with pytest.raises(compat.AliasError, match="layer"):
            gradient_through(stored)
    else:
        close(jax.tree.leaves(gradient_through(stored)), [X.sum()])


@pytest.mark.parametrize("stored", ["jax_checkpoint", "jax_vmap"])
def test_stored_closure_over_a_layer_is_refused_a_gradient(stored, mode):
    with pytest.raises(compat.CaptureError, match="layer"):
        gradient_through(stored)
