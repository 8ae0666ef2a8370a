import os
from pathlib import Path

import pytest

from compat._tools.report import GraphCall, Location, OptimizerRecord, OptimizerUse, Site

NNX = "from flax import nnx\n"
PROGRAM = f"""\
{NNX}@nnx.jit
def step(net, opt: nnx.Optimizer, grads):
    opt.update(grads)
optimizer = nnx.Optimizer(model, tx)
step(model, optimizer, grads)
"""


def use(project, text, kind="update", names=("net",), name="a.py"):
    return OptimizerUse(**project.at(text, name), kind=kind, model_names=list(names))


def audit(project, *uses, shared=False, others=(), loaded=None, **fields):
    made = project.at("nnx.^Optimizer(model")
    step = Site(file="a.py", line=2, transform="jit", needs="tree", optimizers=[Location(**made)])
    return project.audit(
        copies=True,
        loaded=loaded,
        sites=[step],
        optimizers=[OptimizerRecord(**made, uses=list(uses), **fields), *others],
        graph_calls=[GraphCall(**made, name="Optimizer", needs_graph=shared)],
    )


def assert_held(result, reason):
    assert "compat.Optimizer" not in result.text
    assert "    opt.update(grads)" in result.text
    assert "@compat.jit(graph=True, graph_updates=True)" in result.text
    assert reason in result.out


@pytest.mark.parametrize(("shared", "pin"), [(False, ""), (True, ", graph=True")])
def test_an_audited_optimizer_is_rewritten(project, shared, pin):
    project.write(PROGRAM)
    result = project.migrate(audit(project, use(project, "opt.^update"), shared=shared))
    assert result.text == (
        f"import compat\n{NNX}@compat.jit\n"
        "def step(net, opt: compat.Optimizer, grads):\n"
        "    opt.update(net, grads)\n"
        f"optimizer = compat.Optimizer(model, tx, wrt=nnx.Param{pin})\n"
        "step(model, optimizer, grads)\n"
    )
    assert result.notes == []


def test_a_read_of_the_model_becomes_its_name(project):
    project.write(
        PROGRAM.replace(NNX, "from flax import nnx; model = Net()\n") + "optimizer.model(x)\n"
    )
    read = use(project, "optimizer.^model", "model", ["model"])
    assert project.migrate(audit(project, use(project, "opt.^update"), read)).text.endswith(
        "\nmodel(x)\n"
    )


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ("if rare: optimizer.update(grads)\n", "a.py:7 may use it"),
        ("if rare: optimizer.model.eval()\n", "a.py:7 may use it"),
        ("def tune(o): o.update(grads)\nif rare: tune(optimizer)\n", "a.py:7 may use it"),
        ("def tune(o: nnx.Optimizer): o.update(grads)\n", "a.py:7 may use it"),
        ("save(nnx.state(optimizer))\n", "a.py:7 reaches the model through it"),
        ("isinstance(x, nnx.Optimizer)\n", "a.py:7 tests for Flax's class"),
    ],
)
def test_a_use_that_the_audit_missed_holds_everything(project, extra, reason):
    project.write(PROGRAM + extra)
    assert_held(project.migrate(audit(project, use(project, "opt.^update"))), reason)


@pytest.mark.parametrize("names", [[], ["unbound"], ["opt.model"], ["net; net"]])
def test_an_update_without_a_model_holds_everything(project, names):
    project.write(PROGRAM)
    result = project.migrate(audit(project, use(project, "opt.^update", names=names)))
    assert_held(result, "a.py:4 has no name for its model")


def test_an_ignored_use_holds_everything(project):
    project.write(PROGRAM.replace("update(grads)", "update(grads)  # compat: ignore"))
    assert_held(project.migrate(audit(project, use(project, "opt.^update"))), "marked to ignore")


def test_a_subclass_is_left(project):
    project.write(PROGRAM)
    result = project.migrate(audit(project, use(project, "opt.^update"), subclass="TrainState"))
    assert_held(result, "subclass TrainState")


def test_sites_stay_legacy_when_the_rule_is_off(project):
    project.write(PROGRAM)
    assert_held(project.migrate(audit(project, use(project, "opt.^update")), "--ignore=NC201"), "")


def test_optimizers_that_share_an_update_stay_together(project):
    project.write(PROGRAM + "second = nnx.Optimizer(*both)\n")
    update = use(project, "opt.^update")
    second = OptimizerRecord(**project.at("^Optimizer(*both"), uses=[update])
    assert_held(project.migrate(audit(project, update, others=[second])), "also serves")


@pytest.fixture
def two_files(project):
    project.write(PROGRAM)
    project.write("def tune(m, o, g):\n    o.update(grads=g)\n", "b.py")
    elsewhere = use(project, "o.^update", names=["m"], name="b.py")
    return audit(project, use(project, "opt.^update"), elsewhere)


def test_uses_in_several_files_change_together(project, two_files):
    assert "compat.Optimizer(" in project.migrate(two_files).text
    assert Path("b.py").read_text().endswith("o.update(m, g)\n")


@pytest.mark.parametrize("path", [".", "a.py"])
def test_a_file_out_of_reach_holds_everything(project, two_files, path):
    if path == ".":
        project.write("# Edited since.\n", "b.py")
    result = project.run(path, two_files)
    result.text = Path("a.py").read_text()
    assert_held(result, "its use at b.py:2 cannot be rewritten")


def test_a_read_only_file_holds_everything(project, two_files, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "b.py")
    result = project.run(".", two_files)
    result.text = Path("a.py").read_text()
    assert_held(result, "its use at b.py:2 cannot be rewritten")
    assert "b.py: error: cannot be written" in result.err


@pytest.mark.parametrize(("imports", "held"), [("from a import optimizer\n", True), ("", False)])
def test_an_unloaded_file_counts_if_it_imports_the_optimizer(project, imports, held):
    project.write(PROGRAM)
    project.write(f"{NNX}{imports}optimizer.update(grads)\n", "b.py")
    result = project.migrate(audit(project, use(project, "opt.^update"), loaded=["a.py"]))
    assert ("compat.Optimizer(" not in result.text) == held


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("net, tx", "net, tx, wrt=nnx.Param"),
        ("net, tx, LoRA", "net, tx, wrt=LoRA"),
        ("tx=tx, model=net, wrt=LoRA", "tx=tx, model=net, wrt=LoRA"),
    ],
)
def test_an_optimizer_that_stays_in_its_scope_needs_no_audit(project, before, after):
    body = "nnx.Param\ndef fit(net):\n  o = {}.Optimizer({})\n  o.update({}g, value=o.step)\n"
    result = project.rewrite(NNX + body.format("nnx", before, ""))
    assert result.text == f"import compat\n{NNX}" + body.format("compat", after, "net, ")


@pytest.mark.parametrize(
    "rest", ["step(o)", "net = other", "o = other", "o.model", "def f(net): o.update(g)"]
)
def test_without_an_audit_any_doubt_leaves_it(project, rest):
    text = f"{NNX}net = Net()\no = nnx.Optimizer(net, tx)\no.update(g)\n{rest}\n"
    result = project.rewrite(text)
    assert result.text == text
    assert "a.py:3: NC201" in result.notes


def test_later_and_foreign_optimizers_are_not_reported(project):
    text = (
        f"{NNX}net = Net()\nopt = nnx.Optimizer(net, tx, wrt=nnx.Param)\nopt.update(net, g)\n"
        "class SGD: ...\ndef step(optimizer: SGD): optimizer.update(g)\n"
    )
    result = project.rewrite(text)
    assert (result.text, result.notes) == (text, [])


def test_a_global_is_not_the_model_of_an_optimizer_that_is_passed_in(project):
    project.write(PROGRAM + "model = Net()\n")
    result = project.migrate(audit(project, use(project, "opt.^update", names=["model"])))
    assert_held(result, "has no name for its model")
    project.write(PROGRAM + "model = Net()\n")
    update = use(project, "opt.^update", names=["model", "net.model"])
    assert "opt.update(net.model, grads)" in project.migrate(audit(project, update)).text
