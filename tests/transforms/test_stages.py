"""`trace`, `lower`, `eval_shape` and `compile` of a jitted function."""

import jax
import pytest
from support import Gain, Meter, X, close, get, put, refused

import compat
from compat_engine.adapters.jax_adapter import typeof

pytestmark = pytest.mark.usefixtures("mode")


def forward(model, x):
    return model(x)


def test_only_the_compiled_call_writes():
    model, f = Meter(), compat.jit(forward)
    assert "mul" in str(f.trace(model, X).jaxpr)
    assert f.eval_shape(model, X).shape == X.shape
    assert f.lower(model, X).out_info.shape == X.shape
    compiled = f.trace(model, X).lower().compile()
    assert get(model.calls) == 0
    for count in (1, 2):
        close(compiled(model, X), 2 * X)
        assert get(model.calls) == count


def test_compiled_for_an_abstract_model_runs_a_real_one():
    abstract = compat.eval_shape(lambda: Meter(X)), jax.ShapeDtypeStruct(X.shape, X.dtype)
    model = Meter(X)
    close(compat.jit(forward).lower(*abstract).compile()(model, X), X * X)
    assert get(model.calls) == 1


def test_compiled_call_leaves_out_static_arguments():
    f = compat.jit(lambda m, name, x: m(x) * len(name), static_argnums=1)
    close(f.lower(Gain(), "abc", X).compile()(Gain(), X), 6 * X)


def test_compiled_call_donates():
    model = Meter()
    calls = get(model.calls)
    compat.jit(forward, donate_argnums=0).lower(model, x=X).compile()(model, x=X)
    assert calls.is_deleted() and get(model.calls) == 1
    close(get(model.w), 2.0)


def test_compiled_call_refuses_other_arguments():
    model = Meter()
    model.training = True
    compiled = compat.jit(forward).lower(model, X).compile()
    with refused(model, error=TypeError):
        compiled(model, X[:2])
    model.training = False
    with refused(model, error=compat.ArgumentError, match=r"model\.training"):
        compiled(model, X)


def test_stages_of_a_lifted_module_and_of_a_method():
    class Layer(Meter):
        run = compat.jit(forward)

    model = Layer()
    close(compat.jit(model).lower(X).compile()(X), 2 * X)
    close(model.run.lower(X).compile()(X), 2 * X)
    assert get(model.calls) == 2


def test_lowering_and_calling_share_one_trace():
    traces = []
    f = compat.jit(lambda m: traces.append(1) or m(X))
    f.lower(Meter())
    f(Meter())
    assert len(traces) == 1


class Described:
    shape, dtype = (3,), X.dtype


@pytest.mark.parametrize("describe", [typeof, lambda _: Described()])
def test_anything_with_a_shape_and_a_type_can_be_traced(describe):
    model, x = Gain(), describe(X)
    assert compat.eval_shape(forward, model, x).shape == (3,)
    assert compat.make_jaxpr(forward)(model, x).out_avals[0].shape == (3,)
    close(compat.jit(forward).lower(model, x).compile()(model, X), 2 * X)


def test_a_variable_may_hold_a_type_in_place_of_its_array():
    model = Gain()
    put(model.w, typeof(X))
    assert compat.eval_shape(forward, model, 1.0).shape == (3,)


def test_the_stages_give_their_jax_stages_and_layouts():
    lowered = compat.jit(forward).lower(Gain(), X)
    compiled = lowered.compile()
    assert isinstance(lowered.lowered, jax.stages.Lowered)
    assert isinstance(compiled.compiled, jax.stages.Compiled)
    assert isinstance(compiled.input_layouts[0][0], Gain)
