"""Runs the README's first command in a fresh copy of the project, with this Python as `python3`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def first_command() -> str:
    block = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[0]
    return next(line for line in block.splitlines() if line and not line.startswith("#"))


def main() -> int:
    print(command := first_command(), flush=True)
    ignored = [".git", *(line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split())]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*ignored), dirs_exist_ok=True)
        return subprocess.call(command, shell=True, cwd=folder, env=os.environ | {"PATH": path})


if __name__ == "__main__":
    sys.exit(main())
