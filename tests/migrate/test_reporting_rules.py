"""The rules that never rewrite."""

import pytest

from compat._tools.findings.report import Finding, Site

HEAD = """\
import jax
from flax import nnx
class Net(nnx.Module):
  def __init__(self): self.w, self.n = 0, 0; self.v = nnx.Param(0)
"""


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("isinstance(x, nnx.VariableState)", "NC204"),
        ("def f(x: nnx.VariableState): ...", None),
        ("  def f(self): return self.v.value * self.v.value", "NC205"),
        ("  def f(self): self.v = other(); self.v += 1", "NC205"),
        ("  def f(self): self.n += self.w.value", None),
        ("nnx.Param(x, sharding=('a',))", "NC206"),
        ("nnx.with_partitioning(init, ('a',))", "NC206"),
        ("with jax.set_mesh(mesh): nnx.Param(x, sharding=('a',))", None),
        ("jax.ShapeDtypeStruct(s, d, sharding=x)", None),
        ("nnx.set_graph_mode(False)", "NC304"),
        ("nnx.set_graph_mode(False)  # compat: ignore", None),
    ],
)
def test_reported_and_left_alone(project, line, code):
    result = project.rewrite(f"{HEAD}{line}\n")
    assert (result.text, result.status) == (f"{HEAD}{line}\n", 0)
    assert result.notes == ([f"a.py:5: {code}"] if code else [])
    assert ("Fix: " in result.out) == bool(code)


@pytest.mark.parametrize("code", ["NC170", "NC305", "NC306"])
def test_a_move_that_may_change_results_is_reported(project, code):
    project.write("import compat\nfrom flax.nnx import jit, Param\njit(f)\ncompat.jit(f)\n")
    fields = {"file": "a.py", "transform": "jit", "needs": "tree", "findings": [Finding(code=code)]}
    audit = project.audit(sites=[Site(line=line, **fields) for line in (3, 4)])
    assert project.migrate(audit).notes == [f"a.py:3: {code}"]


@pytest.mark.parametrize(
    ("body", "is_stored"),
    [
        ("self.f = nnx.remat(nnx.Linear(1, 1))", True),
        ("self.f = nnx.remat(policy=p)(self.layer)", True),
        ("self.f = nnx.jit(self.forward)", True),
        ("self.f = [nnx.vmap(Imported(rngs=r)) for r in x]", True),
        ("self.f[0] = nnx.remat(self.layers[0])", True),
        ("block = nnx.remat(Imported(rngs)); self.f.append(block)", True),
        ("net = Net(); net.f = nnx.remat(net.f)", True),
        ("self.f = nnx.remat(x)", True),
        ("x = nnx.remat(x); self.f = x", True),
        ("b = Net(); b = nnx.remat(b); self.f = b", True),
        ("self.f = [nnx.remat(b) for b in x]", True),
        ("return nnx.Sequential(nnx.remat(x))", True),
        ("self.f = nnx.remat(lambda x: x)", False),
        ("self.f = nnx.remat(jax.nn.relu)", False),
        ("self.act = jax.nn.relu; self.f = nnx.vmap(self.act)", False),
        ("self.f = nnx.vmap(self.make)(rngs)", False),
        ("make = nnx.vmap(self.make); self.f = make(rngs)", False),
        ("x = nnx.vmap(x); self.f = x(rngs)", False),
        ("return nnx.remat(self.layer)(x)", False),
    ],
)
@pytest.mark.parametrize("method", ["__init__", "f"])
def test_a_stored_transform_of_a_layer_is_reported(project, method, body, is_stored):
    text = f"{HEAD}  def {method}(self, x, rngs): {body}\n"
    assert project.rewrite(text, "--select=NC301,NC306").notes == ["a.py:6: NC306"] * is_stored


@pytest.mark.parametrize(("method", "notes"), [("__init__", ["a.py:6: NC306"]), ("f", [])])
def test_only_a_constructor_is_taken_to_keep_its_lists(project, method, notes):
    text = f"{HEAD}  def {method}(self, x, blocks): blocks.append(nnx.remat(x))\n"
    assert project.rewrite(text, "--select=NC301,NC306").notes == notes
