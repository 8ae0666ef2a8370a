"""NC170 and NC305: a function is wrapped where the audit saw that it can tell."""

import re

import pytest

from compat._tools.findings.report import Finding, Site

HEAD = "import compat, functools\nfrom flax import nnx\nnnx.Param\n"
SHIM = "compat.with_jax_containers"
STEP = HEAD + "@nnx.jit\ndef step(parts):\n    parts['x'] /= 255\n"
WRITE = Finding(code="NC170", message="Flax's jit drops a write to a plain list or dict")
ORDER = Finding(code="NC305", message="Flax rebuilds a plain list or dict with sorted keys")
LEAF = Finding(code="NC170", message="Flax's jit drops a write to a leaf of a State")


def migrate(project, text, *findings):
    """With an audit that has the findings at the last transform in the text."""
    project.write(text)
    name = re.findall(r"nnx\.([a-z_]+)", text)[-1]
    site = Site(**project.at(f"nnx.^{name}"), transform=name, needs="tree", findings=[*findings])
    return project.migrate(project.audit(sites=[site]))


def test_without_an_audit_nothing_is_wrapped(project):
    result = project.rewrite(STEP)
    assert (result.text, result.notes) == (STEP.replace("nnx.jit", "compat.jit"), [])


@pytest.mark.parametrize(
    ("findings", "is_wrapped", "notes"),
    [
        ([], False, []),
        ([WRITE], True, []),
        ([ORDER], True, []),
        ([LEAF], False, ["a.py:4: NC170"]),
        ([WRITE, LEAF], True, ["a.py:4: NC170"]),
    ],
)
def test_the_audit_decides(project, findings, is_wrapped, notes):
    result = migrate(project, STEP, *findings)
    assert result.text == STEP.replace("nnx.jit", "compat.jit" + f"\n@{SHIM}" * is_wrapped)
    assert result.notes == notes


@pytest.mark.parametrize(
    "line",
    [
        "X.jit(<f>)",
        "X.jit(fun=<lambda b: b.pop()>, donate_argnums=0)",
        "X.jit(donate_argnums=0)(<f>)",
        "functools.partial(X.jit, <f>)",
        "X.cond(p, <f>, <g>, parts)",
        "X.switch(i, [<f>, <g>], parts)",
        "def compiled(f): return X.jit(<f>)",
        "X.eval_shape(f, parts)",
    ],
)
def test_each_form_of_call(project, line):
    old = line.replace("X.", "nnx.").replace("<", "").replace(">", "")
    new = line.replace("X.", "compat.").replace("<", f"{SHIM}(").replace(">", ")")
    assert migrate(project, f"{HEAD}{old}\n", WRITE).text == f"{HEAD}{new}\n"


def test_a_decorator_keeps_its_layout(project):
    method = "class A:\n  @functools.partial(\n    {}.jit,\n  )  # why\n{}  def f(_, b): b.pop()\n"
    result = migrate(project, HEAD + method.format("nnx", ""), WRITE)
    assert result.text == HEAD + method.format("compat", f"  @{SHIM}\n")


def test_a_function_that_is_out_of_sight_is_reported(project):
    assert migrate(project, f"{HEAD}fast = nnx.jit\n", WRITE).notes == ["a.py:4: NC170"]
