"""Which path is in use, and how a user can tell."""

import importlib.util
import os
import subprocess
import sys

import pytest

import compat

IS_BUILT = importlib.util.find_spec("compat_engine.plan._native") is not None
WITH = "C extension" if IS_BUILT else "no extension was built"


@pytest.mark.parametrize("value, expected", [("1", "COMPAT_PURE_PYTHON is set"), ("0", WITH)])
def test_version_names_the_path(tmp_path, value, expected):
    command = [sys.executable, "-m", "compat", "--version"]
    environment = {**os.environ, "COMPAT_PURE_PYTHON": value}
    # In a checkout, `-m` would take the sources, where the extension may not be built.
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert compat.__version__ in output and expected in output
