"""Features are detected once, so the circumstances of the first use must not matter."""

import subprocess
import sys

import pytest
from flax import nnx

PROGRAM = """
import contextlib, jax, jax.numpy as jnp, compat
from flax import nnx
from jax._src import xla_bridge

with {context}:
    for name in compat.__all__:
        getattr(compat, name)
assert not xla_bridge.backends_are_initialized()

model = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
compat.jit(model)(jnp.ones((4, 2)))
assert model.mean[0] == 0.5
grads = compat.grad(lambda model: model(jnp.ones((4, 2))).sum(), wrt=nnx.Param)(model)
assert jax.tree.structure(grads) == jax.tree.structure(nnx.state(model, nnx.Param))
assert list(compat.Dict(a=model)) == ["a"]
"""


def contexts():
    """What this Flax has for changing the kind of every new Variable."""
    if hasattr(nnx, "var_defaults"):
        return ["nnx.var_defaults(hijax=True)", "nnx.var_defaults(ref=True)"]
    names = ("use_hijax", "use_refs", "use_mutable_arrays")
    return [f"nnx.{name}(True)" for name in names if hasattr(nnx, name)] or [
        "contextlib.nullcontext()"
    ]


@pytest.mark.parametrize("context", contexts())
def test_loading_starts_no_backend_and_ignores_flaxs_defaults(context):
    command = [sys.executable, "-c", PROGRAM.format(context=context)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
