import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from legacy import legacy_python

NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


class Folder:
    """A copy of a program, and the Python on whose Flax it works."""

    def __init__(self, path):
        self.path, self.python = path, legacy_python()
        self.environment = os.environ | {"JAX_THREEFRY_PARTITIONABLE": "true"}

    def copy(self, source):
        shutil.copytree(source, self.path, dirs_exist_ok=True)

    def write(self, text, name="main.py"):
        (self.path / name).write_text(textwrap.dedent(text).lstrip())

    @property
    def texts(self):
        return {str(it.relative_to(self.path)): it.read_text() for it in self.path.rglob("*.py")}

    def start(self, *arguments, python=None, **variables):
        return subprocess.Popen(
            [python or self.python, *arguments],
            cwd=self.path,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, **options):
        with self.start(*arguments, **options) as process:
            out, err = process.communicate()
        assert process.returncode == status, out + err
        return out, err

    def upgrade(self, *arguments, status=0):
        return self.run("-m", "compat", "upgrade", *arguments, status=status)

    def numbers(self, *arguments, **options):
        found = list(map(float, NUMBER.findall(self.run(*arguments, **options)[0])))
        assert found
        return pytest.approx(found, rel=2e-4, abs=2e-5)

    def numbers_in_tree_mode(self, *arguments):
        """On the Flax of the tests."""
        return self.numbers(*arguments, python=sys.executable, COMPAT_GRAPH_MODE="false").expected


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture
def programs():
    return Path(__file__).parent / "programs"
