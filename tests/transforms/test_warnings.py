import warnings

import jax.numpy as jnp
import pytest
from flax import nnx
from support import Gain, Meter, refused

import compat


def said(category, action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for size in (1, 2, 2):
            action(jnp.ones(size))
    return [warning for warning in seen if warning.category is category]


WRAPPERS = {
    "jit": compat.jit,
    "grad": lambda f: compat.grad(f, wrt=nnx.Param),
    "nested": lambda f: compat.jit(compat.grad(compat.remat(f), wrt=nnx.Param)),
    "cond": lambda f: lambda batch: compat.cond(True, f, f, batch),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_write_to_a_container_of_modules_is_told_once(name):
    def step(batch):
        batch["x"] = batch["x"] / 255
        return batch["x"].sum()

    step.__code__ = step.__code__.replace(co_name=name)  # another function for each case
    wrapped = WRAPPERS[name](step)
    (warning,) = said(compat.ContainerWarning, lambda x: wrapped({"x": x, "model": Gain()}))
    assert "`batch`" in str(warning.message) and warning.filename == __file__
    quiet = WRAPPERS[name](compat.with_jax_containers(lambda batch: step(batch)))
    assert not said(compat.ContainerWarning, lambda x: quiet({"x": x, "model": Gain()}))


def test_other_writes_are_not():
    def body(_, carry):
        carry["x"] = carry["model"](carry["x"])
        return carry

    def run(x):
        compat.fori_loop(0, 2, body, {"x": x, "model": Meter()})
        compat.jit(lambda batch: {**batch, "x": batch["model"](1)})({"x": x, "model": Meter()})
        compat.jit(lambda model, batch: batch.clear())(Meter(), {"x": x})

    assert not said(compat.ContainerWarning, run)


@pytest.mark.filterwarnings("error::compat.ContainerWarning")
def test_as_an_error_it_comes_before_the_write():
    batch = {"x": jnp.ones(1), "model": Gain()}
    with refused(batch, error=compat.ContainerWarning):
        compat.jit(lambda batch: batch.update(x=batch["x"] * 3))(batch)


@pytest.mark.parametrize("name", ["set_graph_mode", "set_graph_updates"])
def test_flaxs_own_switch_is_told_once_unless_ours_was_chosen(name):
    if not hasattr(nnx, name):
        pytest.skip("this Flax has no such switch")

    def loss(m):
        return m(1.0)

    def run(x, **keywords):
        compat.grad(loss, **keywords)(Gain())

    loss.__code__ = loss.__code__.replace(co_name=name)
    assert not said(compat.ModeWarning, run)
    with getattr(nnx, name)(False):
        assert not said(compat.ModeWarning, lambda x: run(x, graph=True, graph_updates=True))
        with getattr(compat, name)(True):
            assert not said(compat.ModeWarning, run)
        (warning,) = said(compat.ModeWarning, run)
    assert f"compat.{name}(False)" in str(warning.message)
