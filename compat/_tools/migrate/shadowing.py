"""Refuse a project in which `import compat` would find a module of its own."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import compat
from compat._tools.errors import ToolError
from compat._tools.migrate.discovery import project_folders


def refuse_shadowing(files: Iterable[Path]) -> None:
    ours = Path(compat.__file__).resolve()
    roots = {root for folder in {file.parent for file in files} for root in _import_roots(folder)}
    for root in sorted(roots):
        for module in (root / "compat.py", root / "compat" / "__init__.py"):
            if os.path.isfile(module) and module.resolve() != ours:
                raise ToolError(
                    f"{module} would shadow nnx-compat's `compat` package, so nothing was "
                    "changed. Rename that module, or move it into a package, and run again."
                )


def _import_roots(folder: Path) -> Iterator[Path]:
    """The folders that are likely to be on `sys.path` when a file in `folder` runs."""
    folder = folder.resolve()
    yield next((f for f in (folder, *folder.parents) if not _is_package(f)), folder)
    for above in project_folders(folder):
        yield from (root for root in (above, above / "src") if not _is_package(root))


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")
