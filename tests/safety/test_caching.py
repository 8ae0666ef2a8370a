"""A cached trace is used when it fits, and only then."""

import collections
import dataclasses
import enum
import functools

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safety.crossings import CACHED, GRAPH, KEPT, ONE, PER_DEVICE, across
from support import Box, Gain, Meter, Tied, close, data, get, put

import compat


@dataclasses.dataclass
class Config:
    k: object


class Level(enum.IntEnum):
    LOW = 1


@pytest.mark.filterwarnings("ignore::compat.RetraceWarning")
@across("jit", "remat", "cond", *PER_DEVICE)
def test_equal_statics_of_different_types_trace_apart(wrap):
    seen = []

    def f(m, x):
        seen.append(repr(m.k))
        return x

    values = [1, 1.0, True, Level.LOW, 0.0, -0.0, (1,), (1.0,), Config(1), Config(1.0)]
    values += [frozenset([1]), frozenset([1.0]), {1: 0}, {1.0: 0}]
    wrapped = wrap(f)
    for value in values:
        wrapped(Box(k=value), ONE)
        assert seen[-1] == repr(value)


@across("jit", "remat", "scan", "while_loop", *PER_DEVICE)
def test_changes_in_place_are_seen(wrap):
    model = Box(sizes=[1], table={"k": 1}, config=Config([1]), tags={1}, layer=Gain())
    compat.set_metadata(model.layer.w, scale=[1])

    def f(m, x):
        parts = *m.sizes, *m.table.values(), *m.config.k, *m.tags, *m.layer.w.scale
        return m.layer(x) * sum(parts)

    wrapped = wrap(f)
    for change in (
        lambda: None,
        lambda: model.sizes.append(2),
        lambda: model.table.update(k=3),
        lambda: model.config.k.append(4),
        lambda: model.tags.add(5),
        lambda: model.layer.w.scale.append(6),
        lambda: compat.set_metadata(model.layer.w, scale=[20]),
    ):
        change()
        close(wrapped(model, ONE), f(model, ONE))


@across(*CACHED, "shard_map", modes=GRAPH)
def test_new_alias_is_seen(wrap):
    def f(m, x):
        put(m.a.w, get(m.a.w) + 1)
        return m(x)

    model, wrapped = Tied(), wrap(f)
    model.b.w = nnx.Param(jnp.asarray(3.0))
    close(wrapped(model, ONE), 4 * 3 * ONE)
    model.b.w = model.a.w
    close(wrapped(model, ONE), 5 * 5 * ONE)


@across(*KEPT)
def test_fresh_objects_of_the_same_structure_do_not_trace_again(wrap):
    traces = []

    def f(m, x):
        traces.append(1)
        return m(x)

    wrapped = wrap(f)
    for w in (1.0, 2.0, 3.0):
        model = Meter(w)
        close(wrapped(model, ONE), w * ONE)
        assert get(model.calls) == 1
    assert len(traces) == 1


@across()
def test_one_call_runs_the_function_once(wrap):
    traces = []

    def f(m, x):
        traces.append(1)
        return m(x)

    wrap(f)(Meter(), ONE)
    assert len(traces) == 1


def test_nan_static_hits_the_cache(mode):
    traces = []
    f = compat.jit(lambda m: traces.append(1))
    for _ in range(2):
        f(Box(k=float("nan")))
    assert len(traces) == 1


def test_static_arguments_of_different_types_trace_apart(mode):
    f = compat.jit(lambda x, k: x * k[0], static_argnums=1)
    for k in (2, 2.0):
        close(f(np.uint8(200), (k,)), jnp.uint8(200) * k)


def test_changed_variable_type_is_seen(mode):
    f = compat.jit(lambda m: isinstance(m.w, nnx.Param))
    assert f(Box(w=nnx.Param(ONE)))
    assert not f(Box(w=nnx.BatchStat(ONE)))


def with_scale(holder):
    holder.scale = 3.0
    return holder


HOLDERS = {
    "OrderedDict": lambda: with_scale(collections.OrderedDict(a=1.0)),
    "partial": lambda: with_scale(functools.partial(Gain())),
}


@across("jit", "grad", "cond")
@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_the_attributes_of_a_container_cross_and_are_watched(wrap, make):
    model, wrapped = Box(options=make()), wrap(lambda m, x: x * m.options.scale)
    for model.options.scale in (3.0, 3.0, 3.0, 4.0):
        close(wrapped(model, ONE), model.options.scale * ONE)
    assert compat.clone(model).options.scale == 4


def test_a_write_keeps_the_attributes_of_an_ordered_dict():
    def f(m):
        m.table["a"] += 1
        m.table.note = m.table.scale + 1

    model = Box(table=data(with_scale(collections.OrderedDict(a=jnp.ones(())))))
    compat.jit(f)(model)
    assert (model.table["a"], vars(model.table)) == (2, {"scale": 3, "note": 4})


def test_a_dict_in_a_variable_has_its_own_order(mode):
    def f(v):
        return jnp.stack(list(get(v).values()))

    jitted = compat.jit(f)
    for items in ({"b": 1.0, "a": 2.0}, {"a": 2.0, "b": 1.0}):
        close(jitted(nnx.Variable(items)), f(nnx.Variable(items)))
