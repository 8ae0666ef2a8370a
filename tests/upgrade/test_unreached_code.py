"""A conversion is not made where code that never ran would break. No program runs here."""

import ast
import textwrap

import pytest

from compat._tools.findings.report import Environment, Report
from compat._tools.syntax.positions import Position
from compat._tools.upgrade.code.project import Audited, Declined, Mark, Project
from compat._tools.upgrade.code.wrapper import with_wrapper
from compat._tools.upgrade.conversions import layer_rngs, optimizer

LAYERS = """
import compat
from flax import nnx
class Block(nnx.Module):
    def __init__(self, config, rngs):
        self.rate = config.dropout
        self.dropout = compat.with_old_rngs(nnx.Dropout)(config.dropout, rngs=rngs)
    def __call__(self, x):
        return self.dropout(x) * (1 - self.rate)
class Net(nnx.Module):
    def __init__(self, config, rngs):
        self.dropout = compat.with_old_rngs(nnx.Dropout)(0.5, rngs=rngs)
        blocks = []
        for _ in range(2):
            blocks.append(Block(config, rngs))
        self.blocks = compat.List(blocks)
    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.dropout(x)
"""
TRAINER = """
import compat
from flax import nnx
def make(model, tx):
    return compat.OldOptimizer(model, tx)
class Trainer:
    def __init__(self, model, tx):
        self.model = model
        self.opt = make(model, tx)
    def step(self, grads):
        self.opt.update(grads)
        return compat.state(self.opt), self.opt.model
"""


@pytest.fixture(params=["in a branch", "in another script"])
def project_with(request):
    def make(text, unreached):
        report = Report(sites=[], files={}, environment=Environment(flax_copies_state=True))
        unreached, audited = textwrap.dedent(unreached), Audited(report, [], [], [])
        if request.param == "in another script":
            other = f"import compat\nfrom main import *\n{unreached}"
            return Project({"main.py": text.encode()}, {"other.py": other}, audited)
        for node in ast.walk(ast.parse(text + unreached)):
            if isinstance(node, ast.stmt) and node.lineno > text.count("\n"):
                audited.unreached.append(Mark("main.py", Position(node.lineno, node.col_offset)))
        return Project({"main.py": (text + unreached).encode()}, {}, audited)

    return make


def converted(conversion, project):
    (proposal,) = conversion.propose(project)
    return proposal.apply(project).contents["main.py"].decode()


@pytest.mark.parametrize(
    "unreached",
    [
        "print(config.dropout, rngs.dropout(), len(model.blocks))",
        "def size(module): return compat.state(module)\nsize(model.blocks[0])",
        "model.dropout.deterministic = True; config.dropout = 0.0",
    ],
)
def test_layers_are_converted_beside_code_that_calls_none(project_with, unreached):
    text = converted(layer_rngs, project_with(LAYERS, unreached))
    assert "block(x, rngs=self.rngs)" in text and "self.dropout(x, rngs=rngs)" in text


@pytest.mark.parametrize(
    ("unreached", "cause"),
    [
        ("for block in model.blocks: block(x)", "may be called"),
        ("def report(module): module(x)\nreport(model.blocks[0])", "may be called"),
        ("first, _ = model.blocks; compat.jit(first)(x)", "may be called"),
        ("parts = {'a': model.dropout}; parts['a'](x)", "may be called"),
        ("model.dropout = lambda x: x", "may replace"),
        ("layer.rngs = nnx.Rngs(5)", "never ran"),
        ("class Noisy(Net):\n    def reseed(self): self.rngs = nnx.Rngs(1)", "never ran"),
        ("import pickle; state = pickle.load(file)", "old checkpoints"),
        ("import orbax.checkpoint; manager.restore(0)", "old checkpoints"),
        ("compat.restore(path, compat.state(model))", "old checkpoints"),
    ],
)
def test_layers_are_not_converted(project_with, unreached, cause):
    with pytest.raises(Declined, match=cause):
        converted(layer_rngs, project_with(LAYERS, unreached))


def test_an_optimizer_from_a_factory_has_the_callers_model(project_with):
    text = converted(optimizer, project_with(TRAINER, "print(args.opt)"))
    assert "self.opt = make(model, tx)" in text and "self.opt.update(self.model, grads)" in text


@pytest.mark.parametrize(
    ("unreached", "cause"),
    [
        ("trainer.model = teacher", "may change while an optimizer holds"),
        ("state['model']", "may name a path"),
        ("state = compat.state(x); state.opt_state", "may name a path"),
        ("compat.restore(path, model, at='model')", "may name a path"),
        ("nnx.replace_by_pure_dict(state, saved)", "old checkpoints"),
    ],
)
def test_an_optimizer_is_not_converted(project_with, unreached, cause):
    with pytest.raises(Declined, match=cause):
        converted(optimizer, project_with(TRAINER, unreached))


def test_no_plain_function_takes_the_place_of_one_that_is_lowered(project_with):
    project = project_with("import compat\n@compat.jit\ndef step(x): ...\n", "step.lower(1)")
    with pytest.raises(Declined, match="needs the transformed function"):
        with_wrapper(project, project.mark(project.sites("jit")[0].node))
