"""`patch -p0` makes of `--diff` what a run without it writes."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from compat._tools.migrate.files.patches import unified_diff

pytestmark = pytest.mark.skipif(not shutil.which("patch"), reason="needs patch")

OLD = "from flax import nnx\n" + "x = 1\n" * 9 + "f = nnx.jit(f)  # é\n"
CELLS = [{"cell_type": "code", "source": OLD.splitlines(keepends=True)}]
FILES = {
    "train copy.py": OLD,
    'a "b"\tc\\é.py': OLD,
    "crlf.py": OLD.replace("\n", "\r\n"),
    "cr.py": OLD.replace("\n", "\r"),
    "sub/unended.py": OLD.rstrip(),
    "n.ipynb": json.dumps({"cells": CELLS}, indent=1),
}


def patch(diff):
    subprocess.run(["patch", "-p0", "--batch", "--fuzz=0"], input=diff, check=True)


@pytest.mark.parametrize("folder", [lambda: ".", os.getcwd], ids=["relative", "absolute"])
def test_the_diff_applies(project, folder):
    paths = [project.write(text, name) for name, text in FILES.items()]
    patch(project.run(folder(), "--diff").out.encode())
    patched = [path.read_bytes() for path in paths]
    for name, text in FILES.items():
        project.write(text, name)
    assert project.run(".").out.count("Rewrote") == len(FILES)
    assert patched == [path.read_bytes() for path in paths]


def test_any_change_of_lines_applies(project):
    choose = random.Random(0).choices
    for size in range(1, 60):
        old, new = (b"".join(choose([b"a\n", b"b\n", b"\n", b"c"], k=size)) for _ in "ab")
        path = project.write(b"first\n" + old)
        patch(unified_diff(path, b"first\n" + old, b"changed\n" + new))
        assert Path(path).read_bytes() == b"changed\n" + new
