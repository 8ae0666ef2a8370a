"""`with_jax_containers`, against what plain JAX does with lists and dicts."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from support import Meter, X, close, contents, line_mesh, refused

import compat

by_value = compat.with_jax_containers


def same(got, want):
    jax.tree.map(close, got, want)


def make_batch():
    return {"y": {"b": X + 1, "a": X}, "x": [X * 255]}


def step(meter, batch):
    batch["x"][0] = batch["x"][0] / 255
    batch["x"].append(X)
    first, second = batch.pop("y").values()
    return {"z": meter(first - 2 * second).sum(), "a": sum(batch["x"]).sum()}


def custom_vjp(f):
    function = compat.custom_vjp(f)
    function.defvjp(lambda m, batch: (step(m, batch), None), lambda saved, g: (None, None))
    return function


def stacked(transformed):
    return lambda *args: {key: value[0] for key, value in transformed(*args).items()}


def fori_loop(f):
    def body(_, carry):
        return carry[0], carry[1], f(*carry[:2])

    return lambda m, b: compat.fori_loop(0, 1, body, (m, b, {"a": 0.0, "z": 0.0}))[2]


TRANSFORMS = {
    "none": lambda f: f,
    "jit": compat.jit,
    "remat": compat.remat,
    "vmap": lambda f: stacked(compat.vmap(f, in_axes=None, axis_size=1)),
    "scan": lambda f: stacked(compat.scan(f, in_axes=(None, None), out_axes=0, length=1)),
    "shard_map": lambda f: compat.shard_map(f, mesh=line_mesh(), in_specs=P(), out_specs=P()),
    "cond": lambda f: lambda *args: compat.cond(True, f, f, *args),
    "switch": lambda f: lambda *args: compat.switch(0, [f], *args),
    "fori_loop": fori_loop,
    "vjp": lambda f: lambda *args: compat.vjp(f, *args, wrt=nnx.Param)[0],
    "custom_vjp": custom_vjp,
    "checkify": lambda f: lambda *args: compat.checkify(f)(*args)[1],
    "jit_partial": lambda f: lambda m, b: compat.jit_partial(f, m)(batch=b),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_containers_cross_as_in_jax_and_modules_as_in_python(transform):
    meter, eager, batch = Meter(), Meter(), make_batch()
    function = transform(by_value(step))
    for _ in range(2):
        result = function(meter, batch)
        expected = jax.tree.map(np.asarray, step(eager, jax.tree.map(jnp.array, make_batch())))
        assert list(result) == ["a", "z"]
        same(result, expected)
    assert contents(meter) == contents(eager)
    assert list(batch) == ["y", "x"]
    same(batch, make_batch())


def test_a_forward_rule_gets_copies_too():
    batch, function = make_batch(), custom_vjp(by_value(step))
    compat.grad(lambda m: function(m, batch)["z"], wrt=nnx.Param)(Meter())
    same(batch, make_batch())


@pytest.mark.parametrize(
    "loop",
    [
        lambda api, f, start: api.fori_loop(0, 3, f(lambda _, c: mix(c)), start),
        lambda api, f, start: api.while_loop(f(lambda c: c["a"] < 30), f(mix), start),
        lambda api, f, start: (
            jax.lax.scan(lambda c, x: (mix(c), x), start, X)
            if api is jax.lax
            else compat.scan(f(lambda c, x: (mix(c), x)))(start, X)
        )[0],
    ],
    ids=["fori_loop", "while_loop", "scan"],
)
def test_a_loop_sees_and_returns_its_carry_sorted(loop):
    start = {"b": 1.0, "a": 5.0}
    got, want = loop(compat, by_value, start), loop(jax.lax, lambda f: f, start)
    same(got, want)
    assert list(got) == list(want)


def mix(carry):
    first, second = carry.values()
    return {"b": first - second, "a": 2 * first}


class Trainer(Meter):
    def take(self, batch):
        return self(batch.pop("x"))

    jitted = compat.jit(by_value(take))
    plain = by_value(take)


def test_methods_keep_writing_to_their_module():
    trainer, eager, batch = Trainer(), Trainer(), {"x": X}
    for method in (trainer.jitted, trainer.plain, compat.jit(by_value(trainer.take))):
        close(method(batch), eager(X))
    assert contents(trainer) == contents(eager)


@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
def test_a_new_wrapper_costs_a_branch_no_trace_and_shares_none_with_the_plain_function():
    traces = []

    def branch(batch):
        traces.append(None)
        return batch.pop("x")

    batch = {"x": X}
    for _ in range(3):
        compat.cond(True, by_value(branch), by_value(branch), batch)
    assert len(traces) == 1 and list(batch) == ["x"]
    compat.cond(True, branch, branch, batch)
    assert batch == {}


def test_it_survives_pickling():
    batch = {"x": X}
    pickle.loads(cloudpickle.dumps(compat.jit(by_value(lambda b: b.pop("x")))))(batch)
    assert list(batch) == ["x"]


def test_what_is_no_function_is_refused():
    with refused(error=compat.ArgumentError, match="takes a function, not a dict"):
        by_value({})
