"""Ask git about a folder. Only git knows all of its ignore rules, and what it tracks."""

import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

# A hook inherits these, and they would hold for every repository that is asked about.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
_UNREADABLE = re.compile(r"could not open directory '(.*)': (.*)")


def listed_paths(folder: Path, on_error: Callable[[Path, str], None]) -> list[Path] | None:
    """What is tracked or not ignored, relative to `folder`. None if git cannot say.

    A submodule or another repository is one entry. A tracked file may have been deleted.
    """
    done = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if done is None:
        return None
    for name, cause in _UNREADABLE.findall(os.fsdecode(done.stderr)):
        on_error(folder, f"holds {name}, which cannot be read: {cause}")
    return sorted({Path(name) for name in os.fsdecode(done.stdout).split("\0")} - {Path()})


def is_ignored(folder: Path) -> bool:
    return _git(folder, "check-ignore", "--quiet", ".") is not None


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes] | None:
    environment = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    try:
        return subprocess.run(
            ["git", "-c", "core.fsmonitor=", *arguments],  # A monitor is a program to run.
            cwd=folder,
            env=environment | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
