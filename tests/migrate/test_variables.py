import pytest

from compat._tools.findings.report import Site, VariableUse

HEAD = """\
import compat
from flax import nnx
class Net(nnx.Module):
  def __init__(self): self.v = nnx.Param(0); self.n = 0
"""
VARIABLE = "class Bounded(nnx.Param):\n  def f(self):"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "  def f(self): self.v *= 2; self.n += 1",
            "  def f(self): self.v.value *= 2; self.n += 1",
        ),
        (f"{VARIABLE} self.low = 0  # a", f"{VARIABLE} compat.set_metadata(self, low=0)  # a"),
        (f"{VARIABLE} self.ends: T = 0, 1", f"{VARIABLE} compat.set_metadata(self, ends=(0, 1))"),
        ("def f(net: Net): net.v += 1", "def f(net: Net): net.v.value += 1"),
        (f"{VARIABLE} self.value = 0", f"{VARIABLE} self.value = 0"),
        (f"{VARIABLE} self.f = 0", f"{VARIABLE} self.f = 0"),
    ],
)
def test_what_the_class_proves_is_rewritten(project, before, after):
    assert project.rewrite(f"{HEAD}{before}\n").text == f"{HEAD}{after}\n"


@pytest.mark.parametrize(
    ("before", "metadata", "after"),
    [
        ("net.v += 1", "", "net.v.value += 1"),
        ("(net.v).tag = nnx.jit(f)", "tag", "compat.set_metadata((net.v), tag=compat.jit(f))"),
        ("v += 1", "", None),
        ("net.n += 1", "", None),
        ("a.x += 1; b.x += 1", "", None),
        ("setattr(v, name, 1)", "tag", None),
    ],
)
def test_what_the_audit_saw_is_rewritten_or_reported(project, before, metadata, after):
    project.write(f"{HEAD}{before}\n")
    audit = project.audit(variable_uses=[VariableUse(file="a.py", line=5, metadata=metadata)])
    result = project.migrate(audit, "--select=NC205,NC301")
    assert result.text == f"{HEAD}{after or before}\n"
    assert result.notes == ([] if after else ["a.py:5: NC205"])


def test_annotations_of_an_older_flax_need_no_mesh(project):
    lines = "nnx.with_partitioning(f, names{0})\nnnx.Param(x, sharding=names{0})\nw.sharding\n"
    result = project.rewrite(HEAD + lines.format(""), "--from-flax=0.10.7")
    expected = lines.format(", eager_sharding=False").replace("w.sharding", f"{SHARDING}(w)")
    assert (result.text, result.notes) == (HEAD + expected, [])


def test_a_file_that_walks_over_modules_keeps_its_plain_containers(project):
    text = f"{HEAD}  def f(self): self.all = [nnx.Param(0)]\nnet.iter_modules()\n"
    assert "self.all = compat.data([nnx.Param(0)])" in project.rewrite(text).text


SHARDING = "compat.old_sharding"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("P(*net.a[0].kernel.sharding)", f"P(*{SHARDING}(net.a[0].kernel))"),
        ("w.sharding.spec", f"{SHARDING}(w).spec"),
        ("w.value.sharding, config.sharding, jax.sharding.Mesh, jax.numpy.ones(1).sharding", None),
        ("nnx.VariableState(v.type, 1)", "compat.state_leaf(v.type, 1)"),
        ("nnx.VariableState(type=t, value=1, a=2)", "compat.state_leaf(type=t, value=1, a=2)"),
        ("state['w'].to_variable()", "compat.to_variable(state['w'])"),
        ("nnx.Param.state(1, a=2)", "nnx.Param(1, a=2).to_state()"),
    ],
)
def test_annotations_and_state_leaves_keep_their_meaning(project, old, new):
    project.write("nnx.with_partitioning(f, names)", "layers.py")
    head = f"{HEAD}import jax\n"
    result = project.rewrite(f"{head}{old}\n", "--from-flax=0.10.7")
    assert (result.text, result.notes) == (f"{head}{new or old}\n", [])


def test_an_annotation_that_is_looked_up_by_name_is_reported(project):
    line = "getattr(nnx.Param(x, sharding=a), 'sharding', None)\n"
    assert project.rewrite(HEAD + line, "--from-flax=0.10.7").notes == ["a.py:5: NC206"]


def test_a_class_that_is_defined_twice_is_still_known(project):
    text = HEAD + "class C(nnx.Variable): ...\n" * 2 + "class Net(nnx.Module):\n"
    text += "  def f(self): self.c = C(0); self.c{} += 1\n"
    assert project.rewrite(text.format("")).text == text.format(".value")


def test_an_operator_on_what_another_file_makes_a_variable_is_reported(project):
    project.write(f"{HEAD}class Count(nnx.Variable): ...\nself.steps = Count(0)\n", "model.py")
    result = project.rewrite("from flax import nnx\nnet.steps += 1\nnet.n += 1\nnet.v -= 1\n")
    assert result.notes == ["a.py:2: NC205", "a.py:4: NC205"]


def test_an_annotation_is_kept_for_a_file_that_does_not_import_flax(project):
    project.write("from flax import nnx\nnnx.with_partitioning(f, names)", "layers.py")
    result = project.rewrite("def axes(p): return p.sharding\n", "--from-flax=0.10.7")
    assert result.text.endswith(f"def axes(p): return {SHARDING}(p)\n")


@pytest.mark.parametrize(
    "line",
    ["from jax.sharding import Mesh", "import jax.sharding as s", "from a.sharding import b"],
)
def test_a_module_named_sharding_is_no_annotation(project, line):
    project.write("from flax import nnx\nnnx.with_partitioning(f, names)", "layers.py")
    text = f"{HEAD}{line}\nimport tools.sharding\ntools.sharding.make()\n"
    assert project.rewrite(text, "--from-flax=0.10.7").text == text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("layer.kernel *= 0.5", "NC205 [will fail]"),
        ("layer.kernel.frozen = True", "NC205 [will fail]"),
        ("net.v.sharding = names", "NC205 [will fail]"),
        ("net.stats = {'seen': nnx.Variable(0)}; net.stats['seen'] += 2", "NC205 [will fail]"),
        ("w = nnx.Param(0); w += 2", "NC205 [will fail]"),
        ("if isinstance(v, nnx.Param): v -= 1", "NC205 [will fail]"),
        ("  def f(self): return self.v == 0", "NC205 [changes numbers]"),
        ("0 != layer.bias", "NC205 [changes numbers]"),
        ("[isinstance(v, nnx.Param) for _, v in s.flat_state()]", "NC204 [changes numbers]"),
        ("f(t, is_leaf=lambda x: isinstance(x, nnx.Variable))", "NC204 [changes numbers]"),
        ("@nnx.jit\ndef f(state): state['w'].value *= 2", "NC204 [changes numbers]"),
        ("def f(s: nnx.State): s.w.value = 2\nnnx.jit(f)", "NC204 [changes numbers]"),
    ],
)
def test_what_may_be_a_variable_or_a_leaf_is_reported(project, line, expected):
    result = project.rewrite(f"{HEAD}{line}\n", "--from-flax=0.10.7")
    assert len(result.notes) == 1 and expected in result.out


@pytest.mark.parametrize(
    "line",
    [
        "layer.kernel.value *= 0.5; layer.kernel[...] += 1; config.scale *= 2; total += 1",
        "layer.kernel.value == 0; layer.bias is None; config.bias == True",
        "[isinstance(v, nnx.Param) for _, v in nnx.iter_graph(net)]",
        "f(t, is_leaf=lambda x: isinstance(x, (nnx.Variable, tuple)))",
        "@nnx.jit\ndef f(net): net.heads['a'].kernel.value *= 2",
        "def f(state): state['w'].value *= 2",
    ],
)
def test_what_has_not_changed_for_it_is_not(project, line):
    assert project.rewrite(f"{HEAD}{line}\n", "--from-flax=0.10.7").notes == []


@pytest.mark.parametrize("has_run", [False, True])
def test_a_write_to_a_leaf_is_left_to_the_audit_only_if_that_saw_the_call(project, has_run):
    project.write(f"{HEAD}@nnx.jit\ndef f(state): state['w'].value *= 2\n")
    site = Site(**project.at("nnx.^jit"), transform="jit", needs="tree")
    result = project.migrate(project.audit(copies=True, sites=[site] * has_run))
    assert ("NC204" in result.out) is not has_run
