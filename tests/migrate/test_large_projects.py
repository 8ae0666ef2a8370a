"""What keeps a run on many files short, and its output prompt."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from compat._tools.findings import report
from compat._tools.migrate import migrator

NNX = "from flax import nnx\nnnx.jit(f)\n"


@pytest.fixture
def parsed(monkeypatch, capsys):
    """Each text that the rules are given, with what was printed since the one before."""
    calls, parse = [], migrator.Source

    def record(text):
        calls.append((text, capsys.readouterr().out))
        return parse(text)

    monkeypatch.setattr(migrator, "Source", record)
    return calls


@pytest.mark.parametrize(("options", "line"), [(["--diff"], "+++ {}.py"), ([], "Rewrote {}.py")])
def test_each_file_is_printed_before_the_next_is_parsed(project, parsed, options, line):
    for name in "abc":
        project.write(NNX, f"{name}.py")
    last = project.run(".", *options).out
    printed = [*(out for _, out in parsed[1:]), last]
    for name, out in zip("abc", printed, strict=True):
        assert line.format(name) in out


def test_a_linen_file_is_checked_but_not_parsed(project, parsed):
    project.write("import flax.linen as nn\nnn.jit(f)\n")
    project.write("import flax.linen as\n", "b.py")
    result = project.run(".")
    assert parsed == []
    assert "b.py: error: does not parse" in result.err


def test_a_changed_method_is_reported_in_a_file_without_nnx(project):
    assert project.rewrite("import flax\nstate.to_pure_dict()\n").notes == ["a.py:2: NC208"]


def test_the_search_for_optimizers_skips_unrelated_files(project, parsed):
    project.write("from flax import nnx\nnnx.Optimizer(model, tx)\n", "train.py")
    project.write(NNX, "other.py")
    record = report.OptimizerRecord(**project.at("nnx.^Optimizer", "train.py"))
    project.run(".", "--diff", project.audit(loaded=["train.py"], optimizers=[record]))
    assert [text for text, _ in parsed].count(NNX) == 1


REPEATED = {
    "calls": "f = nnx.jit(f, static_argnums=(@,)); s = nnx.state(m)\n",
    "functions": "def f@(m):\n    from flax import nnx\n    return nnx.grad(lambda m: m(@))(m)\n",
    "cells": "from flax import nnx\nf = nnx.jit(f, nnx.Param)\n",
    "branches": "if x:\n    from flax import nnx\n    nnx.jit(f, nnx.Param)\n",
    "subclasses": "class N@(N~):\n    def f(self): self.x = [nnx.jit(f)]\n",
    "optimizers": "o@ = nnx.Optimizer(m, optax.sgd(1))\no@.update(g)\nckpt.save(m)\n",
    "classes": """
class Net@(nnx.Module):
    def __init__(self, rngs):
        self.layers = [nnx.Linear(1, 1, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)]
        self.count, self.head = nnx.Param(0), None
        self.run = nnx.remat(self.layers[0])
    def __call__(self, x):
        self.count += 1
        return f"{x.sharding = }", nnx.with_partitioning(x, None)
net.layers.append(nnx.Linear(1, 1))
""",
}


@pytest.mark.parametrize("has_audit", [False, True])
@pytest.mark.parametrize("piece", REPEATED.values(), ids=REPEATED)
def test_the_work_grows_in_proportion_to_a_file(project, piece, has_audit):
    def lines_run(repeats):
        pieces = (piece.replace("@", str(n + 1)).replace("~", str(n)) for n in range(repeats))
        text = "import optax\nfrom flax import nnx\nm = M()\n" + "".join(pieces)
        project.write(text)
        lines = range(1, text.count("\n"))
        sites = [report.Site(file="a.py", line=n, transform="jit", needs="shared") for n in lines]
        audit = [project.audit(copies=True, sites=sites)] * has_audit
        counter, earlier = itertools.count(), sys.gettrace()

        def trace(frame, event, argument):
            next(counter)
            return trace

        sys.settrace(trace)
        try:
            assert project.run("a.py", "--diff", "--from-flax=0.10.7", *audit).status == 1
        finally:
            sys.settrace(earlier)
        return next(counter)

    _, few, more, most = map(lines_run, (1, 10, 40, 70))  # The first run imports.
    assert most - more < 1.02 * (more - few)


@pytest.mark.slow
def test_the_benchmark_runs(project):
    pytest.importorskip("libcst", reason="it is the peer")
    project.write(NNX)
    script = Path(__file__).parents[2] / "benchmarks" / "migration.py"
    command = [sys.executable, script, ".", "--rounds=1"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "ratio" in printed
    assert "none" not in printed
