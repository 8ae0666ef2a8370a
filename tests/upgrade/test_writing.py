"""The files are as they were, or all are new."""

import os
import subprocess
import sys
import time

import pytest

from compat._tools.errors import ToolError
from compat._tools.upgrade.writing import write_all

NAMES = ("a.py", "b.py", "c.py")
CHANGES = dict.fromkeys(NAMES, (b"old", b"new"))
HOOK = """
import os, signal, sys
def before_the_second_file(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("b.py") and "-m" in sys.orig_argv:
        {}
sys.addaudithook(before_the_second_file)
"""


@pytest.fixture
def contents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for name in NAMES:
        (tmp_path / name).write_text("old")
    return lambda: [(tmp_path / name).read_text() for name in NAMES]


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        ("raise OSError(28, 'No space left')", "b.py: No space left"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
    ],
)
def test_a_failure_midway_puts_the_first_file_back(contents, tmp_path, mishap, message):
    (tmp_path / "sitecustomize.py").write_text(HOOK.format(mishap))
    with pytest.raises(ToolError, match=f"nothing was changed.*{message}"):
        write_all(CHANGES)
    assert contents() == ["old"] * 3


def test_the_writing_goes_on_if_the_command_is_killed_midway(contents, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HOOK.format("os.killpg(os.getppid(), 9)"))
    code = f"from compat._tools.upgrade.writing import write_all; write_all({CHANGES})"
    assert subprocess.run([sys.executable, "-c", code], start_new_session=True).returncode == -9
    deadline = time.monotonic() + 60
    while contents()[-1] == "old" and time.monotonic() < deadline:
        time.sleep(0.02)
    assert contents() == ["new"] * 3


def test_a_file_that_was_edited_meanwhile_stops_all(contents, tmp_path):
    (tmp_path / "c.py").write_text("edited")
    with pytest.raises(ToolError, match=r"c\.py was changed by something else"):
        write_all(CHANGES)
    assert contents() == ["old", "old", "edited"]
