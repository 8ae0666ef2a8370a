"""Which code is this library's. This module imports no JAX."""

import os
from pathlib import Path

PACKAGES = ("compat", "compat_engine", "graph_mode", "tree_mode")
FOLDERS = tuple(Path(__file__).parents[2] / package for package in PACKAGES)
_PREFIXES = tuple(f"{folder}{os.sep}" for folder in FOLDERS)


def is_our_file(filename: str) -> bool:
    return filename.startswith(_PREFIXES)
