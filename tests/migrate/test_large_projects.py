"""What keeps a run on many files short, and its output prompt."""

import subprocess
import sys
from pathlib import Path

import libcst as cst
import pytest

from compat._tools.findings import report

NNX = "from flax import nnx\nnnx.jit(f)\n"


@pytest.fixture
def parsed(monkeypatch, capsys):
    """Each text that LibCST parses, with what was printed since the one before."""
    calls, parse = [], cst.parse_module

    def record(text):
        calls.append((text, capsys.readouterr().out))
        return parse(text)

    monkeypatch.setattr(cst, "parse_module", record)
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


def test_the_benchmark_runs(project):
    project.write(NNX)
    script = Path(__file__).parents[2] / "benchmarks" / "migration.py"
    command = [sys.executable, script, ".", "--rounds=1"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "ratio" in printed
    assert "none" not in printed
