"""The rules that never rewrite."""

import pytest

from compat._tools.report import Finding, Site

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


@pytest.mark.parametrize("code", ["NC170", "NC305"])
def test_a_move_that_may_change_results_is_reported(project, code):
    project.write("import compat\nfrom flax.nnx import jit, Param\njit(f)\ncompat.jit(f)\n")
    fields = {"file": "a.py", "transform": "jit", "needs": "tree", "findings": [Finding(code=code)]}
    audit = project.audit(sites=[Site(line=line, **fields) for line in (3, 4)])
    assert project.migrate(audit).notes == [f"a.py:3: {code}"]
