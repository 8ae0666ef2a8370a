"""Static objects are compared by what they hold now, and a trace sees those of its own call."""

import argparse
import collections

import attrs
import ml_collections
import pydantic
import pytest
from flax import nnx, struct
from safety.crossings import ONE, across
from support import Box, X, close, data, get

import compat


class AttrDict(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


@attrs.define
class Attrs:
    scale: object


class Pydantic(pydantic.BaseModel):
    scale: object


class Hashed:
    def __init__(self, scale):
        self.scale = scale

    def __hash__(self):
        return hash(self.scale)

    def __eq__(self, other):
        return self.scale == other.scale


CONFIGS = {
    "namespace": argparse.Namespace,
    "dict subclass": AttrDict,
    "attrs": Attrs,
    "pydantic": Pydantic,
    "ml_collections": lambda scale: ml_collections.ConfigDict({"scale": scale}),
    "own hash": Hashed,
}
configs = pytest.mark.parametrize("make", CONFIGS.values(), ids=CONFIGS)


def scaled(m, x):
    return m.config.scale * x


@configs
@across("jit", "remat")
def test_a_config_is_compared_by_content(wrap, make):
    runs = []
    f = wrap(lambda m, x: runs.append(1) or scaled(m, x))
    model = Box(config=make(scale=1.0))
    for other in (model, model, Box(config=make(scale=1.0))):
        close(f(other, ONE), ONE)
    assert len(runs) == 1
    model.config.scale = 2.0
    close(f(Box(config=make(scale=2.0)), ONE), 2 * ONE)
    close(f(Box(config=make(scale=1.0)), ONE), ONE)
    close(f(model, ONE), 2 * ONE)


@struct.dataclass
class Static:
    config: object = struct.field(pytree_node=False)


PLACES = {
    "attribute": (lambda c: Box(config=c), lambda m: m.config),
    "tuple": (lambda c: Box(configs=(c,)), lambda m: m.configs[0]),
    "metadata": (lambda c: Box(w=nnx.Param(1.0, config=c)), lambda m: m.w.config),
    "pytree": (lambda c: Box(held=data(Static(c))), lambda m: m.held.config),
}


@pytest.mark.parametrize(("place", "find"), PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("transform", [compat.jit, compat.vmap(in_axes=(None, 0))])
def test_a_new_trace_gets_the_config_of_its_own_call(transform, place, find):
    first, second = (place(argparse.Namespace(scale=1.0)) for _ in range(2))
    f = transform(lambda m, x: find(m).scale * x)
    for _ in range(3):
        f(first, X)
    find(first).scale = 5.0
    close(f(second, X[:2]), X[:2])


@configs
def test_a_new_model_gets_the_callers_config(make):
    first, second = Box(config=make(scale=1.0)), Box(config=make(scale=1.0))
    derive = compat.jit(lambda m: Box(config=m.config, w=nnx.Param(ONE)))
    assert derive(first).config is first.config
    assert derive(second).config is second.config


def test_a_gradient_has_the_config_of_its_model():
    f = compat.grad(lambda m: get(m.w), graph=False)
    for _ in range(3):
        model = Box(w=nnx.Param(ONE), config=argparse.Namespace(scale=1.0))
        assert f(model).config is model.config


def test_a_static_argument_is_traced_again_when_its_hash_changes():
    config, f = Hashed(1), compat.jit(lambda x, c: x * c.scale, static_argnums=1)
    f(ONE, config)
    config.scale = 2
    close(f(ONE, config), 2 * ONE)


def test_a_nested_config_is_compared_by_content():
    config = argparse.Namespace(inner=collections.UserDict(sizes=[1]))
    f = compat.jit(lambda m: sum(m.config.inner["sizes"]))
    f(Box(config=config))
    config.inner["sizes"].append(2)
    assert f(Box(config=config)) == 3


def test_a_subclass_of_a_container_is_compared_with_its_attributes():
    class Sizes(list):
        pass

    class Ordered(collections.OrderedDict):
        pass

    sizes, order = Sizes(), Ordered(a=1, b=2)
    sizes.scale = order.scale = 1
    f = compat.jit(lambda m: m.sizes.scale * next(iter(m.order.values())))
    model = Box(sizes=sizes, order=order)
    f(model)
    sizes.scale = 3
    assert f(model) == 3
    order.move_to_end("a")
    assert f(model) == 6
