"""The Python files under the audit's folder, found at a bounded cost: it may hold data sets."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

MAX_FOLDERS = 2_000
MAX_ENTRIES = 2_000
"""Of one folder."""
_SKIPPED = frozenset({"__pycache__", "build", "dist-packages", "node_modules", "site-packages"})
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})


def python_files(root: Path) -> Iterator[str]:
    """The nearest first."""
    pending = deque([str(root)])
    for _ in range(MAX_FOLDERS):
        if not pending:
            return
        with contextlib.suppress(OSError), os.scandir(folder := pending.popleft()) as listing:
            entries = list(itertools.islice(listing, MAX_ENTRIES))
            if folder != str(root) and any(e.name in _ENVIRONMENT_MARKERS for e in entries):
                continue
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SKIPPED:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif entry.name.endswith(".py") and entry.is_file(follow_symlinks=False):
                    yield entry.path
