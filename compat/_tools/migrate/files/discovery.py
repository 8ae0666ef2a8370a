"""Find the files under the given paths. Git lists a folder: only it knows all of its rules."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from compat._tools.output import say

SUFFIXES = (".py", ".ipynb")
_OTHER_SUFFIXES = (".pyi", ".pyt", ".pyw", ".gyp", ".gypi", ".tac", ".wsgi", "")
"""Of a file that is named. A script may have none."""
_SKIPPED_FOLDERS = frozenset(
    {".git", ".hg", ".ipynb_checkpoints", ".nox", ".tox", "node_modules", "site-packages"}
)
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# A hook inherits these, and they would hold for every repository that is asked about.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
_UNREADABLE = re.compile(r"could not open directory '(.*)': (.*)")
_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")

OnError = Callable[[Path, str], None]


def find_files(paths: Iterable[Path], on_error: OnError) -> list[Path]:
    """Each file once. A path that is named is taken even if git ignores it.

    Inside a folder, symbolic links are skipped, since they may lead out of the project.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        for file in _expand(path, on_error):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def project_folders(folder: Path, otherwise: Path = Path()) -> list[Path]:
    """`folder` and its parents, up to the repository's root, or else up to `otherwise`."""
    folders = [folder.resolve(), *folder.resolve().parents]
    tops = [f for f in folders if os.path.exists(f / ".git")] or [otherwise.resolve()]
    return folders[: folders.index(tops[0]) + 1] if tops[0] in folders else folders[:1]


def _expand(path: Path, on_error: OnError) -> Iterator[Path]:
    try:
        path.stat()
        if path.is_dir():
            yield from _search(path, on_error)
        elif path.is_file() and _is_python(path):
            yield path
        else:
            on_error(path, "is not a Python file, a notebook or a folder")
    except OSError as error:
        on_error(path, f"cannot be read: {error.strerror}")


def _is_python(file: Path) -> bool:
    """At least where pre-commit says so, since its hook names those files."""
    with file.open("rb") as content:
        is_script = re.match(rb"#!.*python", content.readline(1000)) is not None
    return is_script or file.suffix.lower() in (*SUFFIXES, *_OTHER_SUFFIXES)


def _search(folder: Path, on_error: OnError) -> Iterator[Path]:
    is_closed = functools.cache(lambda path: os.path.islink(path) or _is_foreign(path))
    for name in sorted(_listed(folder, on_error)):
        path = folder / name
        if os.path.islink(path) or any(is_closed(folder / p) for p in name.parents[:-1]):
            continue
        if os.path.isdir(path):
            yield from () if is_closed(path) else _search(path, on_error)
        elif path.suffix.lower() in SUFFIXES and os.path.isfile(path):
            yield path


def _is_foreign(folder: Path) -> bool:
    return folder.name in _SKIPPED_FOLDERS or any(
        os.path.exists(folder / marker) for marker in _ENVIRONMENT_MARKERS
    )


def _listed(folder: Path, on_error: OnError) -> set[Path]:
    """Relative to `folder`. Another repository is one entry, and a tracked file may be gone."""
    if not _has_git(os.environ.get("PATH")):
        return set(map(Path, os.listdir(folder)))
    with contextlib.ExitStack() as stack:
        where: tuple[str, ...] = ()
        answer = _git(folder, *_LIST)
        if answer.returncode:  # There is no repository, as in an unpacked archive.
            where = _as_repository(project_folders(folder)[-1], stack)
            answer = _git(folder, *where, *_LIST)
        if not answer.stdout and _git(folder, *where, "check-ignore", "-q", ".").returncode == 0:
            # The folder itself is ignored, but the user has named it. Only its own rules count.
            answer = _git(folder, *_as_repository(folder.resolve(), stack), *_LIST)
    if answer.returncode:
        on_error(folder, f"cannot be listed: {os.fsdecode(answer.stderr).strip()}")
    for name, cause in _UNREADABLE.findall(os.fsdecode(answer.stderr)):
        on_error(folder, f"holds {name}, which cannot be read: {cause}")
    return {Path(name) for name in os.fsdecode(answer.stdout).split("\0")} - {Path()}


@functools.cache
def _has_git(search_path: str | None) -> bool:
    """macOS has a stand-in of that name, which fails."""
    if shutil.which("git", path=search_path) and _git(Path(), "--version").returncode == 0:
        return True
    say("warning: git is missing, so the files that it would ignore are taken too", sys.stderr)
    return False


def _as_repository(root: Path, stack: contextlib.ExitStack) -> tuple[str, ...]:
    """Options with which git takes `root` for a new repository, and writes nothing there."""
    empty = stack.enter_context(tempfile.TemporaryDirectory())
    _git(Path(empty), "init", "--bare", "--template=")
    return f"--git-dir={empty}", f"--work-tree={root}"


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    environment = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    return subprocess.run(
        ["git", "-c", "core.fsmonitor=", *arguments],  # A monitor is a program to run.
        cwd=folder,
        env=environment | {"LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
