"""Transforms that a class or a module holds, as Flax and JAX see them."""

import copy
import inspect
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import Box, Gain, X, close, get

import compat

METHODS = {
    "remat": compat.remat,
    "jit": compat.jit,
    "vmap": compat.vmap(in_axes=(None, 0)),
    "scan": compat.scan(in_axes=(None, 0), out_axes=0),
    "nested": lambda f: compat.jit(compat.remat(f)),
    "containers": lambda f: compat.with_jax_containers(compat.remat(f)),
}
needs_tabulate = pytest.mark.skipif(not hasattr(nnx, "tabulate"), reason="no `nnx.tabulate`")


def projection(transform):
    class Projection(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

        @transform
        def __call__(self, x):
            return self.linear(x)

    return Projection


@needs_tabulate
@pytest.mark.parametrize("transform", METHODS.values(), ids=METHODS)
def test_flax_tabulates_a_transformed_call_and_leaves_it_as_it_was(transform, mode):
    cls, x = projection(transform), jnp.ones((5, 3))
    model, method = cls(), vars(cls)["__call__"]
    close(model(x), model.linear(x))
    table = nnx.tabulate(model, x, console_kwargs={"width": 160, "force_terminal": False})
    assert "float32[5,2]" in table and "kernel: float32[3,2]" in table
    assert vars(cls)["__call__"] is method
    close(model(x), model.linear(x))


def test_a_transformed_method_can_be_inspected_and_copied():
    cls = projection(compat.jit)
    model, method = cls(), cls.__call__
    assert list(inspect.signature(method).parameters) == ["self", "x"]
    assert not inspect.iscoroutinefunction(method)
    assert model.__call__.eval_shape(X).shape == method.eval_shape(model, X).shape == (2,)
    for twin in (copy.copy(method), copy.deepcopy(method)):
        close(twin(model, X), model.linear(X))
    close(pickle.loads(cloudpickle.dumps(model))(X), model.linear(X))


def once(primals, tangents):
    return primals[0], tangents[0]


def twice(primals, tangents):
    return primals[0], 2 * tangents[0]


def ruled(*rules):
    def wrap(layer):
        outer = compat.remat(inner := compat.custom_jvp(layer))
        for rule in rules:
            inner.defjvp(rule)
        return outer

    return wrap


STORED = [
    compat.remat,
    compat.remat(prevent_cse=False),
    compat.remat(policy=jax.checkpoint_policies.dots_saveable),
    compat.remat(graph=False),
    compat.jit,
    compat.vmap(in_axes=0),
    compat.vmap(in_axes=1),
    lambda layer: compat.vmap(layer, in_axes=(compat.StateAxes({nnx.Param: 0}),)),
    lambda layer: compat.vmap(layer, in_axes=(compat.StateAxes({nnx.Param: 1}),)),
    lambda layer: compat.jit(compat.remat(layer)),
    lambda layer: compat.jit(compat.vmap(layer)),
    lambda layer: compat.remat(compat.with_jax_containers(layer)),
    lambda layer: compat.with_jax_containers(compat.remat(layer)),
    lambda layer: compat.split_rngs(splits=2)(compat.remat(layer)),
    lambda layer: compat.split_rngs(splits=3)(compat.remat(layer)),
    lambda layer: compat.fork_rngs(split=2)(compat.remat(layer)),
    lambda layer: compat.with_rngs(split=2)(compat.remat(layer)),
    lambda layer: compat.set_graph_mode(True)(compat.remat(layer)),
    lambda layer: compat.set_graph_mode(False)(compat.remat(layer)),
    lambda layer: compat.set_graph_updates(False)(compat.remat(layer)),
]


def test_treedefs_are_equal_just_if_the_transforms_were_made_alike():
    layer = Gain()  # before Flax 0.11 it is a leaf
    firsts, seconds = ([jax.tree.structure(wrap(layer)) for wrap in STORED] for _ in range(2))
    assert [[b for b in seconds if a == b] for a in firsts] == [[b] for b in seconds]
    assert jax.tree.structure(compat.remat(layer, prevent_cse=True)) == firsts[0]
    assert jax.tree.structure(compat.remat(nnx.Dropout(0.5))) != firsts[0]


@pytest.mark.skipif(jax.tree_util.all_leaves([Gain()]), reason="modules are no pytrees")
def test_two_models_with_stored_transforms_can_be_averaged():
    models = [Box(block=compat.remat(Gain(w))) for w in (1.0, 5.0)]
    close(jax.tree.map(lambda a, b: (a + b) / 2, *models).block(X), 3 * X)


def test_a_trace_serves_another_model_only_if_it_is_right(mode):
    traces = []

    @compat.jit
    def run(model, x):
        traces.append(None)
        return model.block(x), compat.grad(lambda m, x: m.block(x), argnums=1)(model, x)

    assert run(Box(block=compat.remat(Gain(3.0))), 1.0) == (3, 3)
    assert run(Box(block=compat.remat(Gain(4.0))), 1.0) == (4, 4)
    assert len(traces) == 1
    assert run(Box(block=ruled(once)(Gain(4.0))), 1.0) == (4, 1)
    assert run(Box(block=ruled(twice)(Gain(4.0))), 1.0) == (4, 2)
    assert run(Box(block=ruled(once, twice)(Gain(4.0))), 1.0) == (4, 2)


def test_a_new_rule_for_one_model_is_not_that_of_another():
    first, second = (Box(block=compat.custom_jvp(Gain())) for _ in range(2))
    slope = compat.jit(compat.grad(lambda m, x: m.block(x).sum(), argnums=1))
    for model in (first, second) * 2:
        model.block.defjvp(once)
        slope(model, 1.0)
    first.block.defjvp(twice)
    assert (slope(second, X)[0], slope(first, X)[0]) == (1, 2)


def test_a_stored_transform_under_a_switch_can_be_copied():
    model = Box(block=compat.set_graph_mode(False)(compat.remat(Gain())))
    close(copy.deepcopy(model).block(X), 2 * X)


def test_a_shared_trace_still_sees_a_captured_module_change():
    teacher = Gain(2.0)

    class Student(Gain):
        def __call__(self, x):
            return get(self.w) * teacher(x)

    run = compat.jit(lambda model: model.block(1.0))
    assert run(Box(block=compat.remat(Student(1.0)))) == 2
    teacher = Gain(3.0)
    with pytest.warns(compat.CaptureWarning):
        assert run(Box(block=compat.remat(Student(5.0)))) == 15
