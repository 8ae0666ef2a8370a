import os
from pathlib import Path

import pytest

from compat._tools.findings.report import GraphCall, Location, OptimizerRecord, OptimizerUse, Site

NNX = "from flax import nnx; import optax\n"
PROGRAM = f"""\
{NNX}@nnx.jit
def step(net, opt: nnx.Optimizer, grads):
    opt.update(grads)
optimizer = nnx.Optimizer(model, optax.sgd(1))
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


def assert_held(result, reason, cls="compat.OldOptimizer"):
    assert f"optimizer = {cls}(model, " in result.text
    assert "compat.Optimizer" not in result.text
    assert "    opt.update(grads)" in result.text
    assert "@compat.jit(graph=True, graph_updates=False)" in result.text
    assert reason in result.out


@pytest.mark.parametrize(("shared", "pin"), [(False, ""), (True, ", graph=True")])
def test_an_audited_optimizer_is_rewritten(project, shared, pin):
    project.write(PROGRAM)
    result = project.migrate(audit(project, use(project, "opt.^update"), shared=shared))
    assert result.text == (
        f"import compat\n{NNX}@compat.jit\n"
        "def step(net, opt: compat.Optimizer, grads):\n"
        "    opt.update(net, grads)\n"
        f"optimizer = compat.Optimizer(model, optax.sgd(1), wrt=nnx.Param{pin})\n"
        "step(model, optimizer, grads)\n"
    )
    assert result.notes == []


def test_a_read_of_the_model_becomes_its_name(project):
    project.write(
        PROGRAM.replace(NNX, NNX.replace("\n", "; model = Net()\n")) + "optimizer.model(x)\n"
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
        ("isinstance(x, nnx.Optimizer)\n", "a.py:7 refers to Flax's class"),
        ("if rare: nnx.state(trainer)\n", "a.py:7 may take the state"),
        ("optimizer.tx = other\n", "a.py:7 replaces its transformation"),
        ("import pickle; pickle.dump(optimizer, f)\n", "a.py:7 hands it to code"),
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


def test_a_subclass_holds_its_model(project):
    project.write(PROGRAM)
    result = project.migrate(audit(project, use(project, "opt.^update"), subclass="TrainState"))
    assert_held(result, "subclass TrainState")


def test_sites_stay_in_graph_mode_when_the_rule_is_off(project):
    project.write(PROGRAM)
    result = project.migrate(audit(project, use(project, "opt.^update")), "--ignore=NC201")
    assert_held(result, "", "nnx.Optimizer")


def test_a_transformation_that_may_see_the_tree_holds_its_model(project):
    project.write(PROGRAM.replace("sgd(1)", "adamw(1, mask=mask)"))
    result = project.migrate(audit(project, use(project, "opt.^update")))
    assert_held(result, "a.py:5 has a transformation that may look")
    assert "opt: compat.OldOptimizer" in result.text


def test_one_hard_optimizer_does_not_block_another(project):
    project.write(PROGRAM + "hard = nnx.Optimizer(critic, tx)\nhard.update(grads=g)\n")
    update = use(project, "hard.^update", names=[])
    hard = OptimizerRecord(**project.at("^Optimizer(critic"), uses=[update])
    result = project.migrate(audit(project, use(project, "opt.^update"), others=[hard]))
    assert "opt: nnx.Optimizer, grads):\n    opt.update(net, grads)" in result.text
    assert result.text.endswith("compat.OldOptimizer(critic, tx)\nhard.update(grads=g)\n")
    assert result.notes == []


def test_code_that_serves_both_releases_is_left(project):
    program = PROGRAM.replace("optax.sgd(1)", "tx, wrt=nnx.Param")
    project.write(program + "if later: optimizer.update(model, grads)\n")
    result = project.migrate(audit(project, use(project, "opt.^update")))
    assert_held(result, "does not show which Flax", "nnx.Optimizer")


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
    body = "tx = optax.sgd(1); nnx.Param\n"
    body += "def fit(net):\n  o = {}.Optimizer({})\n  o.update({}g, value=o.step)\n"
    result = project.rewrite(NNX + body.format("nnx", before, ""))
    assert result.text == f"import compat\n{NNX}" + body.format("compat", after, "net, ")


def assert_only_the_class_changes(project, text):
    result = project.rewrite(f"{NNX}nnx.Param\n{text}\n")
    changed = text.replace("nnx.Optimizer", "compat.OldOptimizer")
    assert (result.text, result.notes) == (f"import compat\n{NNX}nnx.Param\n{changed}\n", [])


@pytest.mark.parametrize(
    "rest",
    [
        "step(o)",
        "net = other",
        "o = other",
        "o.model",
        "def f(net): o.update(g)",
        "o.tx = other",
        "o.update(g, value_fn=f)",
    ],
)
def test_without_an_audit_any_doubt_keeps_the_model(project, rest):
    text = f"net = Net()\no = nnx.Optimizer(net, optax.sgd(1))\no.update(g)\n{rest}"
    assert_only_the_class_changes(project, text)


@pytest.mark.parametrize(
    ("tx", "is_blind"),
    [
        ("optax.adamw(schedule, 0.9, weight_decay=0.1)", True),
        ("optax.chain(optax.clip(1), optax.MultiSteps(optax.adam(1), 2))", True),
        ("optax.inject_hyperparams(optax.adam)(learning_rate=1)", True),
        ("optax.inject_hyperparams(optax.adamw)(1, mask=m)", False),
        ("optax.chain(optax.add_decayed_weights(1, m), optax.sgd(1))", False),
        ("optax.MultiSteps(optax.multi_transform(txs, labels), 2)", False),
        ("optax.adafactor(1, weight_decay_mask=m)", False),
        ("optax.adamw(**options)", False),
        ("optax.chain(*parts)", False),
        ("make_tx()", False),
    ],
)
def test_only_a_transformation_that_cannot_see_the_tree_gets_bare_arrays(project, tx, is_blind):
    result = project.rewrite(f"{NNX}net = Net()\no = nnx.Optimizer(net, {tx})\no.update(grads=g)\n")
    assert result.text.endswith("o.update(net, g)\n" if is_blind else "o.update(grads=g)\n")
    assert ("compat.Optimizer(" if is_blind else "compat.OldOptimizer(") in result.text


SUBCLASS = "class S(nnx.Optimizer):\n  def __init__(self, m): super().__init__(m, tx{})\n"


@pytest.mark.parametrize(
    "text",
    [
        "def make() -> nnx.Optimizer[Net]: return nnx.Optimizer(*both)",
        "o = nnx.Optimizer(m, tx, wrt=LoRA)\ndef step(p): p.update(g)\nstep(o)",
        "Opt = nnx.Optimizer\ndef step(o: nnx.Optimizer): o.update(g)",
        SUBCLASS.format(""),
        SUBCLASS.format(", wrt=LoRA") + "  def update(self, g, x): super().update(g)\n"
        "opt = S(m)\ndef step(s): s.update(g, x)",
        "class S(nnx.Optimizer[Net]): ...\nS(m, tx)",
    ],
)
def test_what_is_written_for_the_old_flax_needs_no_audit(project, text):
    assert_only_the_class_changes(project, text)


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (SUBCLASS.format(", wrt=W") + "  def update(self, g): super().update(self.model, g)", []),
        ("o = nnx.Optimizer(m, tx, wrt=W)\ndef f(optimizer): optimizer.update(m, grads=g)", []),
        ("o = nnx.ModelAndOptimizer(m, tx)\no.update(g)\nisinstance(o, nnx.Optimizer)", []),
        ("o = nnx.Optimizer(m, tx, wrt=W)\nmetrics.update(x)", ["a.py:2: NC201"]),
        ("try: o = nnx.Optimizer(m, tx)\nexcept TypeError: ...\no.update(m, g)", []),
        ("o = nnx.Optimizer(m, tx, **options)", ["a.py:2: NC201"]),
    ],
)
def test_what_may_be_written_for_a_later_flax_is_left(project, text, notes):
    result = project.rewrite(f"{NNX}{text}\n")
    assert (result.text, result.notes) == (f"{NNX}{text}\n", notes)


@pytest.mark.parametrize(("flax", "cls"), [("0.10.7", "compat.Old"), ("0.11.0", "nnx.")])
def test_the_release_settles_a_call_that_fits_both(project, flax, cls):
    result = project.rewrite(f"{NNX}nnx.Optimizer(m, tx, wrt=W)\n", f"--from-flax={flax}")
    assert result.text.endswith(f"\n{cls}Optimizer(m, tx, wrt=W)\n")
    assert result.notes == []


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
