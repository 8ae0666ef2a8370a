"""Refuse a project in which `import compat` would find a module of its own."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import compat
from compat._tools.errors import ToolError
from compat._tools.migrate.files.discovery import project_folders

_PROJECT_FILES = ("pyproject.toml", "setup.cfg", "setup.py")


def refuse_shadowing(files: Iterable[Path]) -> None:
    ours = Path(compat.__file__).resolve()
    places = {(file.parent, file.name != "compat.py") for file in files}
    roots = {root for place in places for root in _import_roots(*place)}
    for root in sorted(roots):
        for module in (root / "compat.py", root / "compat" / "__init__.py"):
            if os.path.isfile(module) and module.resolve() != ours:
                raise ToolError(
                    f"{module} would shadow nnx-compat's `compat` package, so nothing was "
                    "changed. Rename that module, or move it into a package, and run again."
                )


def _import_roots(folder: Path, may_be_script: bool) -> Iterator[Path]:
    """The folders that are likely to be on `sys.path` when a file in `folder` runs."""
    folders = project_folders(folder)
    projects = [f for f in folders if f in (folders[-1], Path.cwd()) or _is_project(f)]
    for project in projects:
        yield from (root for root in (project, project / "src") if not _is_package(root))
    # A folder inside a package is a part of it, with or without an `__init__.py`.
    packages = list(filter(_is_package, folders[: folders.index(projects[0])]))
    start = packages[-1] if packages else folders[0]
    if packages or may_be_script:
        yield next((f for f in (start, *start.parents) if not _is_package(f)), start)


def _is_project(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _PROJECT_FILES)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")
