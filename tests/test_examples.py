"""The example and the benchmarks run as a user would run them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(script, *arguments, folder):
    command = [sys.executable, ROOT / script, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_modes(tmp_path):
    output = run("examples/two_modes.py", folder=tmp_path)
    first, last = map(float, output.splitlines()[0].partition("loss")[2].split("->"))
    assert last < first / 2
    assert "still_tied=True" in output
    assert "embed.embedding, self.head.embedding" in output
    assert "kernel (4, 3, 1), mean (3,)" in output


def test_benchmark_reports_every_peer(tmp_path):
    arguments = ["empty", "grad", "--sizes", "28", "--rounds", "1", "--json", "figures.json"]
    run("benchmarks/overhead.py", *arguments, folder=tmp_path)
    figures = json.loads((tmp_path / "figures.json").read_text())["empty"]["mlp 28"]
    assert {"jax.jit, flat", "compat tree", "compat legacy", "nnx legacy"} <= figures.keys()
