"""Decorator forms, and arguments by keyword and by default, as in JAX."""

import inspect
import subprocess
import sys
from pathlib import Path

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
"""


@pytest.mark.slow
def test_type_checkers_see_the_users_signature(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(TYPED)
    # Only our own annotations matter here, and reading JAX's takes many times longer.
    for package in ("compat", "graph_mode", "tree_mode"):
        (tmp_path / package).symlink_to(Path(compat.__file__).parents[1] / package)
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\nno_site_packages = True\nignore_missing_imports = True\n"
    )
    command = [sys.executable, "-m", "mypy", "user.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    lines = enumerate(TYPED.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, output
