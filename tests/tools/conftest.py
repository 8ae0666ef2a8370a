import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from flax import nnx

import compat
from compat._core.call import observer
from compat._tools.api_names import FUNCTIONS
from compat._tools.audit.watchers.annotations import ANNOTATORS
from compat._tools.audit.watchers.variables import IN_PLACE
from compat._tools.cli.main import main
from compat_engine.adapters import flax as flax_adapter

PRELUDE = "import functools, jax, jax.numpy as jnp, optax, compat; from flax import nnx; "
PRELUDE += "from support import *"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(Path("audit.json").read_text())

    @property
    def verdicts(self):
        """For each site its line, transform, mode and codes."""
        return [
            (s["line"], s["transform"], s["needs"], *(f["code"] for f in s["findings"]))
            for s in self.report["sites"]
        ]

    @property
    def idle(self):
        return [(site["line"], site["name"]) for site in self.report["not_exercised"]]


def _patched_namespaces():
    """What the commands change in a process, which they normally have to themselves."""
    modules = [m for name, m in sys.modules.items() if name.startswith("flax.nnx")]
    node = flax_adapter.Node
    return [
        *((module, (FUNCTIONS | ANNOTATORS) & vars(module).keys()) for module in modules),
        (compat, {"__doc__"}),
        (nnx.Optimizer, {"__init__", "update", "model"}),
        (node, {"__setattr__"}),
        (type(node), {"__call__"}),
        (flax_adapter.Variable, {"__setattr__", *IN_PLACE}),
        (observer, {"active"}),
        (os, {"_exit", "execv", "execve"}),
        (sys, {"argv", "path"}),
    ]


class Shell:
    """A folder that is the working directory, and the `compat` command run there."""

    def __init__(self, capfd):
        self._capfd, self._folder = capfd, os.getcwd()

    def write(self, text, name="main.py", prelude=True):
        """The prelude goes before the first line break, so lines count from 2."""
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(PRELUDE * prelude + textwrap.dedent(text), "utf-8")

    def compat(self, *arguments):
        """In this process, which is then put back as it was."""
        saved = [
            (owner, name, vars(owner).get(name))
            for owner, names in _patched_namespaces()
            for name in names
        ]
        environment, modules = dict(os.environ), dict(sys.modules)
        sys.path = list(sys.path)
        sys.path.insert(0, "")  # the entry that the command replaces
        try:
            status = main(arguments)
        finally:
            for owner, name, value in saved:
                if value is not None or owner is observer:
                    setattr(owner, name, value)
                elif name in vars(owner):
                    delattr(owner, name)
            os.environ.clear()
            os.environ.update(environment)
            sys.modules["__main__"] = modules["__main__"]
            for name in sys.modules.keys() - modules.keys():
                if str(vars(sys.modules[name]).get("__file__")).startswith(self._folder):
                    del sys.modules[name]
        return Result(status, *self._capfd.readouterr())

    def audit(self, text, *options, status=0):
        self.write(text)
        result = self.compat("audit", "--output", "audit.json", *options, "main.py")
        assert result.status == status, result.err
        return result

    def record(self, text, *options, status=0):
        self.write(text)
        result = self.compat("record", "--output", "before.rec", *options, "main.py")
        assert result.status == status, result.err
        return result

    def verify(self, text=None, *options):
        """The verdict, and the exit status under "status"."""
        if text:
            self.write(text)
        result = self.compat("verify", "--against=before.rec", "--format=json", *options, "main.py")
        assert result.out, result.err
        start = result.out.index('{\n  "outcome"')  # pytest's `sys.stdout` is not the descriptor
        rest = {"status": result.status, "out": result.out[:start], "err": result.err}
        return json.loads(result.out[start:]) | rest

    def python(self, *arguments):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        return Result(done.returncode, done.stdout, done.stderr)


@pytest.fixture
def shell(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    return Shell(capfd)


@pytest.fixture
def old_flax():
    if flax_adapter.STATE_HOLDS_VARIABLES:
        pytest.skip("needs the Optimizer and the Rngs of Flax 0.10")


@pytest.fixture
def flax_transforms():
    try:
        nnx.jit(lambda: None)()
    except TypeError:
        pytest.skip("the transforms of this Flax need an older JAX")
    with flax_adapter.legacy_switches():  # as the programs in these tests were written
        yield
