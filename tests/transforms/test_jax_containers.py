"""Plain data and `with_jax_containers`, against what JAX does with lists and dicts."""

import collections
import dataclasses
import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safety.crossings import ONE, across
from support import Meter, X, close, contents, get, line_mesh, refused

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
        return carry[0], jax.tree.map(jnp.copy, carry[1]), f(*carry[:2])

    return lambda m, b: compat.fori_loop(0, 1, body, (m, b, {"a": 0.0, "z": 0.0}))[2]


TRANSFORMS = {
    "none": by_value,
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


both_ways = pytest.mark.parametrize("passing", [lambda f: f, by_value], ids=["plain", "wrapped"])


@both_ways
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_containers_cross_as_in_jax_and_modules_as_in_python(transform, passing):
    meter, eager, batch = Meter(), Meter(), make_batch()
    function = transform(passing(step))
    for _ in range(2):
        result = function(meter, batch)
        expected = jax.tree.map(np.asarray, step(eager, jax.tree.map(jnp.array, make_batch())))
        assert list(result) == ["a", "z"]
        same(result, expected)
    assert contents(meter) == contents(eager)
    assert list(batch) == ["y", "x"]
    same(batch, make_batch())


@both_ways
def test_a_forward_rule_gets_copies_too(passing):
    batch, function = make_batch(), custom_vjp(passing(step))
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
@both_ways
def test_a_loop_sees_and_returns_its_carry_sorted(loop, passing):
    start = {"b": 1.0, "a": 5.0}
    got, want = loop(compat, passing, start), loop(jax.lax, lambda f: f, start)
    same(got, want)
    assert list(got) == list(want)


def mix(carry):
    first, second = carry.values()
    return {"b": first - second, "a": 2 * first}


def test_a_carry_that_no_step_writes_comes_back_as_a_sorted_copy():
    meter, start = Meter(), {"b": X, "a": X}
    carry = compat.fori_loop(0, 2, lambda _, carry: carry, (meter, start))
    assert carry[0] is meter and list(carry[1]) == ["a", "b"] and list(start) == ["b", "a"]


ORDERS = {
    "dict": dict,
    "defaultdict": lambda items: collections.defaultdict(list, items),
    "OrderedDict": collections.OrderedDict,
    "tuple keys": lambda items: {(key,): value for key, value in items},
}


@pytest.mark.parametrize("make", ORDERS.values(), ids=ORDERS)
def test_keys_have_the_order_and_cost_the_traces_that_they_do_in_jax(make, mode):
    def run(jit):
        traces, items = [], [(10, 1.0), (9, 2.0), (-1, 3.0)]
        f = jit(lambda batch: traces.append(1) or (jnp.stack(list(batch.values())), batch))
        results = [f(make(order)) for order in (items, items[::-1]) * 2]
        return len(traces), [(stack.tolist(), type(d), list(d)) for stack, d in results]

    assert run(compat.jit) == run(jax.jit)


def test_derivatives_and_residuals_are_sorted():
    def f(w):
        return {"z": 2 * w, "y": 3 * w}

    def orders(api, **options):
        ruled, seen = api.custom_vjp(lambda w: w, **options), []
        ruled.defvjp(lambda w: (w, f(w)), lambda saved, g: (seen.append(saved) or g,))
        jax.grad(ruled)(1.0)
        return [list(d) for d in (*api.jvp(f, (1.0,), (1.0,)), api.jacrev(f)(1.0), *seen)]

    assert orders(compat, graph_updates=False) == orders(jax)


@pytest.mark.parametrize("name", ["jit", "cond"])
def test_data_in_a_partial_beside_a_module_is_a_value(name, mode):
    meter, batch = Meter(), make_batch()
    bound = functools.partial(step, meter, batch=batch)
    run = compat.jit(bound) if name == "jit" else lambda: compat.cond(True, bound, bound)
    for _ in range(2):
        same(run(), step(Meter(), jax.tree.map(jnp.array, make_batch())))
    same(batch, make_batch())
    assert get(meter.calls) == 2


def test_the_gradient_of_a_dict_is_sorted():
    def loss(params):
        return params["w"] * params["b"] ** 2

    got, want = (grad(loss)({"w": 2.0, "b": 3.0}) for grad in (compat.grad, jax.grad))
    assert list(got.items()) == list(want.items())


@functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=[])
@dataclasses.dataclass
class Batch:
    x: object


def test_a_pytree_class_is_a_value(mode):
    batch = Batch(X)
    compat.jit(lambda batch: setattr(batch, "x", batch.x / 255))(batch)
    assert batch.x is X


@pytest.mark.filterwarnings("ignore::compat.ContainerWarning")
@across("jit", "grad", "cond", "scan")
def test_beside_a_module_a_write_is_kept_but_not_one_to_the_data_within(wrap):
    def f(parts, x):
        parts["batch"]["x"] = parts["batch"]["x"] / 2
        parts["total"] = parts["total"] + parts["meter"](parts["batch"]["x"])
        return x

    batch = {"x": ONE}
    parts, wrapped = {"meter": Meter(), "batch": batch, "total": 0 * ONE}, wrap(f)
    for _ in range(2):
        wrapped(parts, ONE)
    assert parts["batch"] is batch and batch["x"] is ONE
    close(parts["total"], 2 * ONE)
    assert get(parts["meter"].calls) == 2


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


def test_a_container_that_holds_a_module_is_copied_too():
    def take(parts):
        return parts.pop("meter")(parts.pop("x")), next(iter(parts)) == "a"

    parts = {"x": X, "meter": Meter(), "z": 1, "a": 2}
    for function in (compat.jit, lambda f: lambda parts: compat.cond(True, f, f, parts)):
        y, is_sorted = function(by_value(take))(parts)
        close(y, 2 * X)
        assert is_sorted and list(parts) == ["x", "meter", "z", "a"]
    assert get(parts["meter"].calls) == 2


def test_it_survives_pickling():
    batch = {"x": X}
    pickle.loads(cloudpickle.dumps(compat.jit(by_value(lambda b: b.pop("x")))))(batch)
    assert list(batch) == ["x"]


def test_what_is_no_function_is_refused():
    with refused(error=compat.ArgumentError, match="takes a function, not a dict"):
        by_value({})
