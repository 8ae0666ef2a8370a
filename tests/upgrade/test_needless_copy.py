"""`copy=True` may go only where the program gives the same without it, on a Flax that shares."""

import textwrap

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import compat
from compat._tools.findings.report import Environment, Report
from compat._tools.upgrade.code.project import Audited, Project
from compat._tools.upgrade.conversions import needless_copy

PRELUDE = """
import compat, jax
from flax import nnx
from support import get, put
class Holder(nnx.Module):
    def __init__(self, inner):
        self.inner = inner
def grow(layer):
    put(layer.bias, get(layer.bias) + 1)
"""
NEEDLESS = [
    "return sum(x.size for x in jax.tree.leaves(compat.state(model, copy=True)))",
    "state = compat.state(model, copy=True); compat.update(other, state); grow(model)",
    "_, state = compat.split(model, copy=True); n = len(state); grow(model); return n",
    """
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    graphdef, state = compat.split(layer, copy=True)
    return state
    """,
    """
    @jax.jit
    def step(graphdef, state):
        layer = compat.merge(graphdef, state, copy=True)
        grow(layer)
        return compat.state(layer, copy=True)
    return step(*compat.split(model))
    """,
]
NEEDED = [
    "state = compat.state(model, copy=True); grow(model); return state",
    "state = compat.state(model, copy=True); grow(model); compat.update(model, state)",
    "state = compat.state(model, copy=True); state['bias'][...] += 1",
    "kept = {}; kept.update(compat.state(model, copy=True)); grow(model); return kept",
    "kept = [compat.state(model, copy=True)]; grow(model); return kept",
    "state = compat.state(Holder(model), copy=True); grow(model); return state",
    "grow(compat.merge(*compat.split(model), copy=True))",
    "graphdef, state = compat.split(model); grow(compat.merge(graphdef, state, copy=True))",
    """
    layer = alias = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    state = compat.state(layer, copy=True)
    grow(alias)
    return state
    """,
    """
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    states = []
    for _ in range(2):
        grow(layer)
        states.append(compat.state(layer, copy=True))
    return states
    """,
    """
    for number in range(2):
        if number:
            grow(model)
            compat.update(other, state)
        state = compat.state(model, copy=True)
    """,
    "state = compat.state(model, copy=True); later = lambda: state; grow(model); return later()",
]


def source_of(body):
    return f"{PRELUDE}def main(model, other):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


def converted(text):
    report = Report(sites=[], files={}, environment=Environment(flax_copies_state=True))
    project = Project({"main.py": text.encode()}, {}, Audited(report, [], [], []))
    for proposal in list(needless_copy.propose(project)):
        project = proposal.apply(project)
    return project.contents["main.py"].decode()


def numbers(text):
    layers, namespace = [nnx.Linear(1, 1, rngs=nnx.Rngs(seed)) for seed in (1, 2)], {}
    exec(text, namespace)
    found = namespace["main"](*layers), [compat.state(layer) for layer in layers]
    return [float(jnp.sum(leaf)) for leaf in jax.tree.leaves(compat.pure(found))]


@pytest.mark.parametrize("body", NEEDLESS)
def test_it_goes(body):
    text = source_of(body)
    assert "copy" not in converted(text)
    assert numbers(text.replace("copy=True", "copy=False")) == numbers(text)


@pytest.mark.parametrize("body", NEEDED)
def test_it_stays(body):
    assert converted(source_of(body)) == source_of(body)
