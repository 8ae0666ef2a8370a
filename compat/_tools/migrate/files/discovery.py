"""Find the files under the given paths."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from compat._tools.migrate.files import git

SUFFIXES = (".py", ".ipynb")
_SKIPPED_FOLDERS = frozenset(
    {".git", ".hg", ".ipynb_checkpoints", ".nox", ".tox", "node_modules", "site-packages"}
)
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")

OnError = Callable[[Path, str], None]
_Ignores = list[tuple[Path, GitIgnoreSpec]]


def find_files(paths: Iterable[Path], on_error: OnError) -> list[Path]:
    """Each file once. A path that is named is taken even if git ignores it.

    Inside a folder, symbolic links are skipped, since they may lead out of the project.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        for file in _expand(path, on_error):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def project_folders(folder: Path) -> list[Path]:
    """`folder` and its parents, up to the repository's root, or else the working directory."""
    folders = [folder.resolve(), *folder.resolve().parents]
    tops = [f for f in folders if os.path.exists(f / ".git")] or [Path.cwd()]
    return folders[: folders.index(tops[0]) + 1] if tops[0] in folders else folders[:1]


def _expand(path: Path, on_error: OnError) -> Iterator[Path]:
    try:
        path.stat()
        if path.is_dir():
            yield from _search(path, on_error)
        elif path.is_file() and path.suffix.lower() in (*SUFFIXES, ".pyi", ".pyw", ""):
            yield path
        else:
            on_error(path, "is not a Python file, a notebook or a folder")
    except OSError as error:
        on_error(path, f"cannot be read: {error.strerror}")


def _search(folder: Path, on_error: OnError) -> Iterator[Path]:
    listed = git.listed_paths(folder, on_error)
    if listed is None:
        above = reversed(project_folders(folder)[1:])
        yield from _walk(folder, [i for parent in above for i in _ignores(parent)], on_error)
    elif not listed and git.is_ignored(folder):  # but named, and so wanted
        yield from _walk(folder, [], on_error)
    else:
        is_closed = functools.cache(lambda path: os.path.islink(path) or _is_foreign(path))
        for name in listed:
            path = folder / name
            if os.path.islink(path) or any(is_closed(folder / p) for p in name.parents[:-1]):
                continue
            if os.path.exists(path / ".git") and not is_closed(path):
                yield from _search(path, on_error)
            elif path.suffix.lower() in SUFFIXES and os.path.isfile(path):
                yield path


def _walk(folder: Path, ignores: _Ignores, on_error: OnError) -> Iterator[Path]:
    """Where git has no answer, as in an unpacked archive, `.gitignore` files still count."""
    try:
        ignores = [*ignores, *_ignores(folder.resolve())]
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        on_error(Path(error.filename or folder), f"cannot be read: {error.strerror}")
        return
    for entry in entries:
        path = folder / entry.name
        if entry.is_dir(follow_symlinks=False):
            if not _is_foreign(path) and not _is_ignored(path, "/", ignores):
                is_repository = os.path.exists(path / ".git")
                yield from (
                    _search(path, on_error) if is_repository else _walk(path, ignores, on_error)
                )
        elif (
            entry.is_file(follow_symlinks=False)
            and path.suffix.lower() in SUFFIXES
            and not _is_ignored(path, "", ignores)
        ):
            yield path


def _is_foreign(folder: Path) -> bool:
    return folder.name in _SKIPPED_FOLDERS or any(
        os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS
    )


def _ignores(folder: Path) -> _Ignores:
    specs = []
    for file in (folder / ".git/info/exclude", folder / ".gitignore"):
        if os.path.isfile(file):
            lines = file.read_text("utf-8-sig", errors="surrogateescape").splitlines()
            specs.append((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))))
    return specs


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed pattern, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: Path, ending: str, ignores: _Ignores) -> bool:
    for folder, spec in reversed(ignores):  # The nearest file that has a verdict decides.
        verdict = spec.check_file(path.resolve().relative_to(folder).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False
