"""Decorator forms, and arguments by keyword and by default, as in JAX."""

import inspect
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import Meter, X, close, get

import compat

DECORATORS = ["jit", "remat", "vmap", "scan", "grad", "value_and_grad", "custom_vjp"]
PAIRS = {"jit": jax.jit, "remat": jax.checkpoint, "vmap": jax.vmap, "grad": jax.grad}


@pytest.mark.parametrize("name", DECORATORS)
def test_both_decorator_forms_keep_name_and_signature(name):
    def step(carry, x):
        """One step."""

    transform = getattr(compat, name)
    for f in (transform(step), transform(graph=True)(step)):
        assert (f.__name__, f.__doc__) == ("step", "One step.")
        assert inspect.signature(f) == inspect.signature(step)


@pytest.mark.parametrize("name", DECORATORS)
def test_bad_decoration_is_refused_at_once(name):
    with pytest.raises(TypeError, match="callable"):
        getattr(compat, name)(3)
    with pytest.raises(TypeError, match="graph"):
        getattr(compat, name)(lambda carry, x: x, graph="yes")


@pytest.mark.parametrize("name", PAIRS)
def test_keywords_and_defaults_behave_as_in_jax(name):
    def f(x, scale=2.0, *rest, label="abc", shift=1.0, **more):
        return (x * scale * len(label) * shift + x * sum(rest) + x * sum(more.values())).sum()

    ours, plain = getattr(compat, name)(f), PAIRS[name](f)
    for args, kwargs in [((), {}), ((X, X), {}), ((), {"scale": X, "shift": X, "f": X})]:
        close(ours(X, *args, **kwargs), plain(X, *args, **kwargs))


@pytest.mark.parametrize("name", ["jit", "remat", "grad", "vmap"])
def test_module_passed_by_keyword_is_updated(name, mode):
    model = Meter(X)
    zeros = np.zeros(3, np.int32)
    model.calls = type(model.calls)(zeros)
    getattr(compat, name)(lambda x, *, graph: graph(x).sum())(X, graph=model)
    close(get(model.calls), zeros + 1)


@pytest.mark.parametrize("name", ["jit", "remat", "grad", "vmap"])
def test_missing_argument_is_pythons_error(name):
    with pytest.raises(TypeError, match="second"):
        getattr(compat, name)(lambda first, second: first)(X)


@pytest.mark.parametrize("name", ["remat", "vmap", "grad"])
def test_transforms_work_on_methods(name, mode):
    options = {"remat": {}, "vmap": {"in_axes": (None, 0)}, "grad": {"argnums": 1}}[name]

    class Layer(Meter):
        @getattr(compat, name)(**options)
        def run(self, x):
            return self(x).sum()

    model = Layer()
    close(model.run(X), PAIRS[name](lambda x: (2 * x).sum())(X))
    assert get(model.calls) == 1


TYPED = """
import compat
from flax import nnx
from typing_extensions import assert_type

def step(x: int, *, name: str = "") -> float:
    return 1.0

class Model:
    @compat.jit
    def run(self, x: int) -> float:
        return 1.0

good: float = compat.jit(step)(1, name="a") + compat.jit(static_argnames="name")(step)(1)
good = compat.vmap(step, in_axes=0)(1) + compat.remat()(step)(1) + Model().run(1)
compat.jit(step).lower(1).compile()
compat.jit(step)("a")  # wrong
compat.jit(donate_argnums=0)(step)(1, nam="a")  # wrong
compat.vmap(step)("a")  # wrong
compat.vmap(in_axes=0)(step)("a")  # wrong
compat.scan(step)("a")  # wrong
compat.remat(step)("a")  # wrong
compat.grad(step)("a")  # wrong
compat.value_and_grad(has_aux=True)(step)("a")  # wrong
compat.custom_vjp(step)("a")  # wrong
compat.grad(step, argnum=0)  # wrong
Model().run("a")  # wrong
bad: str = compat.jit(step)(1)  # wrong
compat.jitt  # wrong

layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
assert_type(compat.merge(*compat.split(layer)), nnx.Linear)
graphdef, params, rest = compat.split(layer, nnx.Param, ...)
assert_type(compat.merge(graphdef, params, rest), nnx.Linear)
assert_type(nnx.merge(compat.graphdef(layer), compat.state(layer)), nnx.Linear)
assert_type(compat.eval_shape(lambda: layer), nnx.Linear)
assert_type(compat.value_and_grad(step)(1)[0], float)
assert_type(compat.value_and_grad(argnums=0)(step)(1)[0], float)
assert_type(compat.split_rngs(splits=2)(step)(1), float)
assert_type(compat.shard_map(in_specs=(), out_specs=())(step)(1), float)
assert_type(compat.AliasError("why"), compat.AliasError)
assert_type(compat.with_rngs(layer, split=2), nnx.Linear)
assert_type(compat.data([1]), list[int])
optimizer: compat.Optimizer[nnx.Linear]
compat.jit(fun=step, keep_unused=True)
compat.grad(f=step)
compat.vmap(step, in_axis=0)  # wrong
compat.vmap(in_axis=0)  # wrong
compat.pmap(step, in_axis=0)  # wrong
compat.jit(step, static_argnum=0)  # wrong
compat.jit_partial(step, 1, donate_argnum=0)  # wrong
compat.remat(step, polcy=None)  # wrong
compat.make_jaxpr(step, return_shapes=True)  # wrong
"""


@pytest.mark.slow
def test_type_checkers_see_the_users_signature(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    lines = enumerate(TYPED.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, output


@pytest.mark.parametrize(
    "name", [*DECORATORS, "custom_jvp", "jacfwd", "jacrev", "hessian", "pmap", "checkify", "to_jax"]
)
def test_a_keyword_that_cannot_be_passed_on_is_refused(name):
    with pytest.raises(compat.UnsupportedError, match="nonsense"):
        getattr(compat, name)(abs, nonsense=1)(X)


@pytest.mark.parametrize("name", ["grad", "value_and_grad"])
@pytest.mark.parametrize("has_aux", [False, True])
@pytest.mark.skipif("with_logs" not in inspect.signature(jax.grad).parameters, reason="too old")
def test_with_logs_has_the_form_of_jaxs(name, has_aux):
    def f(x):
        return (x * x, x) if has_aux else x * x

    ours, theirs = (getattr(lib, name)(f, has_aux=has_aux, with_logs=True) for lib in (compat, jax))
    assert ours(3.0) == theirs(3.0)


@pytest.mark.parametrize("name", DECORATORS)
def test_the_attributes_of_the_function_are_kept(name):
    def f(x):
        return x

    f.tag = 3
    assert getattr(compat, name)(compat.jit(f)).tag == 3


def test_the_remedy_depends_on_where_the_value_is_and_not_on_its_name():
    with pytest.raises(compat.ArgumentError, match="static"):
        compat.jit(lambda results_dir: 0)("abc")
    with pytest.raises(compat.ArgumentError, match="Leave it out"):
        compat.jit(lambda: "abc")()
