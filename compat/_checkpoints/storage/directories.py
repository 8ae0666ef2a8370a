"""Finding a checkpoint's directory, and replacing what it holds so that a kill loses nothing.

Orbax commits a new directory at once, but overwrites by deleting first. So it commits inside the
user's folder, which is never replaced, and the files then move up in steps that can be resumed.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

from etils import epath

from compat._checkpoints.storage import locks, processes
from compat_engine.errors import ArgumentError, CheckpointError, VersionError

T = TypeVar("T")
Location = str | os.PathLike[str]

_METADATA = "_METADATA"
_STAGING, _READY = f"{locks.PREFIX}tmp-", f"{locks.PREFIX}ready"
_OPTIONAL = re.compile(
    r"ocdbt\.process_\d+|_sharding|_strings\.json|array_metadatas|commit_success\.txt"
)
"""What an old checkpoint may have and the new one not."""


def is_remote(location: Location) -> bool:
    return os.fspath(location).startswith("gs://")


def _absolute(location: Location) -> epath.Path:
    if not isinstance(location, (str, os.PathLike)):
        raise ArgumentError(f"`path` is a {type(location).__name__}. Pass a directory first.")
    if is_remote(location):
        return epath.Path(location)
    if not os.fspath(location):
        raise ArgumentError('`path` is empty. For the working directory, pass ".".')
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(location)):  # `pathlib` keeps one slash of two
        raise CheckpointError(
            f'{location} is a URL that Orbax cannot use. Pass a local path, or "gs://" as a str.'
        )
    path = os.path.realpath(os.path.expanduser(location))
    if os.sep != "\\" and "\\" in path:
        raise CheckpointError(f"Orbax cannot use {path}, since it has a backslash. Rename it.")
    return epath.Path(path)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except VersionError:
        raise
    except (OSError, ImportError) as error:  # a remote path needs a package of its own
        raise CheckpointError(f"The checkpoint's path cannot be used: {error}") from error


def writable(location: Location) -> epath.Path:
    path = _absolute(location)
    if reserved := re.search(r"\[[^/]+\]|\.__lock(?=/|$)|\.orbax-checkpoint-tmp(?!.*/)", str(path)):
        raise CheckpointError(
            f"Orbax cannot write to {path}, since `{reserved[0]}` has a meaning of its own there. "
            "Use another name."
        )
    return path


def _is_checkpoint(path: epath.Path) -> bool:
    return bool(path.is_dir() and (path / _METADATA).exists())


def _entries(path: epath.Path) -> list[epath.Path]:
    return [entry for entry in path.iterdir() if not entry.name.startswith(locks.PREFIX)]


def _is_vacant(path: epath.Path) -> bool:
    return not path.exists() or (path.is_dir() and not _entries(path))


def _find(path: epath.Path) -> epath.Path:
    # Where a save of layout 1 that was killed may have left the checkpoint.
    if _is_vacant(path) and _is_checkpoint(earlier := path.parent / f".{path.name}.compat-old"):
        return earlier
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}: nothing has that path.")
    if not path.is_dir():
        raise CheckpointError(
            f"{path} is a file, and an Orbax checkpoint is a directory. Read a msgpack file with "
            "`flax.serialization.msgpack_restore`, and restore from its result. For a pickle there "
            "is `compat.unpickle_state`, but a pickle can run any code: load only one you trust."
        )
    for candidate in (path, path / "default"):  # the latter in a step of a `CheckpointManager`
        if _is_checkpoint(candidate):
            return candidate
    inside = sorted(
        child.name
        for child in _entries(path)
        if _is_checkpoint(child) or (child.is_dir() and (child / "_CHECKPOINT_METADATA").exists())
    )
    if inside:
        inside.sort(key=len)  # so that steps are in the order of their numbers
        raise CheckpointError(
            f"{path} is no checkpoint itself. Pass one of those in it: {', '.join(inside[-12:])}."
        )
    raise CheckpointError(
        f"{path} is not an Orbax checkpoint, or is an incomplete one: it has no `_METADATA` file."
    )


def require_only_steps(folder: epath.Path) -> None:
    """A manager takes each numbered folder for a step, and deletes it in its turn."""
    if _is_checkpoint(folder):
        raise CheckpointError(
            f"{folder} is one checkpoint, and no directory of steps. Use `compat.restore` on it."
        )
    for step in _entries(folder) if folder.is_dir() else ():
        if step.name.isdigit() and step.is_dir():
            names = {entry.name for entry in step.iterdir()}
            # A kill may have left a step half deleted.
            if "_CHECKPOINT_METADATA" not in names and names - {"default", "commit_success.txt"}:
                raise CheckpointError(
                    f"{step} is no checkpoint, but would be taken for a step. Give the manager a "
                    "directory of its own."
                )


def remove(entry: epath.Path) -> None:
    if entry.is_dir() and not os.path.islink(entry):
        entry.rmtree()
    else:
        entry.unlink()


def _move_up(folder: epath.Path) -> None:
    """With no readers. `_METADATA` goes last each time, and so tells how far a killed call got."""
    if not (ready := folder / _READY).exists():
        return
    names = sorted((entry.name for entry in ready.iterdir()), key=_METADATA.__eq__)
    if names and _is_checkpoint(folder):
        for old in sorted(_entries(folder), key=lambda entry: entry.name == _METADATA):
            if old.name in names or _OPTIONAL.fullmatch(old.name):
                remove(old)
    for name in names:
        (ready / name).rename(folder / name)
    ready.rmdir()


def _finish_killed_save(folder: epath.Path) -> None:
    if (folder / _READY).exists():
        with locks.no_readers(folder):
            _move_up(folder)


def _has_lock(path: epath.Path) -> bool:
    return not is_remote(path) and locks.has_readers_lock(path)


def _lock_for_reading(path: epath.Path, held: contextlib.ExitStack) -> bool:
    """Returns whether the folder has a lock."""
    while _has_lock(path):
        held.enter_context(locks.reader(path))
        if not (path / _READY).exists():
            return True
        held.close()
        _finish_killed_save(path)
    return False


def read(location: Location, action: Callable[[epath.Path], T]) -> T:
    """No save replaces the checkpoint while the action runs on its directory."""
    path = _absolute(location)
    with explained(), contextlib.ExitStack() as held:
        is_locked = processes.on_first(lambda: _lock_for_reading(path, held))

        def was_replaced() -> bool:
            return not is_locked and processes.on_first(lambda: _has_lock(path))

        try:
            result = processes.together(lambda: action(_find(path)))
        except (CheckpointError, OSError):
            if not was_replaced():
                raise
        else:
            if not was_replaced():
                return result
            del result
    return read(location, action)


def _require_room(path: epath.Path, overwrite: bool) -> None:
    if _is_vacant(path):
        return
    if not _is_checkpoint(path):
        raise CheckpointError(
            f"{path} exists and is not a checkpoint, so it is never replaced. Use another path."
        )
    if not overwrite:
        raise CheckpointError(f"{path} exists. Use another path, or pass `overwrite=True`.")


def _remove_staged(folder: epath.Path) -> None:
    """What stays does no harm, and a failure here must not hide the one that led to it."""
    with contextlib.suppress(OSError):
        for entry in folder.iterdir():
            if entry.name.startswith(_STAGING):
                remove(entry)


@explained()
def _claim(path: epath.Path, overwrite: bool, held: contextlib.ExitStack) -> str:
    """Returns where Orbax is to write. A path that is new appears only when it is complete."""
    if is_remote(path):
        if path.exists():
            raise CheckpointError(f"{path} exists, and cannot be replaced safely. Use a new path.")
        return str(path)
    if path.exists():
        folder = path
        if not _has_lock(path):  # so that nothing is written in a stranger's folder
            _require_room(path, overwrite)
        held.enter_context(locks.only_writer(path, path))
        _finish_killed_save(path)
        _require_room(path, overwrite)
    else:
        (folder := path.parent / f".{path.name}{locks.PREFIX}tmp").mkdir(
            parents=True, exist_ok=True
        )
        held.enter_context(locks.only_writer(folder, path))
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        if path.exists():
            raise locks.busy(path)
        _finish_killed_save(folder)
    _remove_staged(folder)
    held.callback(_remove_staged, folder)
    return str(folder / f"{_STAGING}{uuid.uuid4().hex}")


@explained()
def _publish(staged: epath.Path, path: epath.Path) -> None:
    if is_remote(path):
        return
    folder = staged.parent
    with locks.no_readers(folder):
        staged.rename(folder / _READY)
        _move_up(folder)
    if folder != path:
        folder.rename(path)


def write(path: epath.Path, action: Callable[[epath.Path], None], overwrite: bool) -> None:
    """The action writes a checkpoint to the new directory that it is given."""
    with contextlib.ExitStack() as held:
        staged = epath.Path(processes.on_first(lambda: _claim(path, overwrite, held)))
        action(staged)
        processes.on_first(lambda: _publish(staged, path))
