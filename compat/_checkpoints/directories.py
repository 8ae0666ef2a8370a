"""Finding a checkpoint's directory, and replacing one so that a kill loses nothing."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from compat._checkpoints import orbax_files
from compat._checkpoints.orbax_files import is_checkpoint
from compat_engine.errors import ArgumentError, CheckpointError

Location = str | os.PathLike[str]


def _is_remote(location: Location) -> bool:
    return re.match(r"(gs|s3|az)://", os.fspath(location)) is not None


def _absolute(location: Location) -> epath.Path:
    if not isinstance(location, (str, os.PathLike)):
        raise ArgumentError(f"`path` is a {type(location).__name__}. Pass a directory first.")
    if "://" in os.fspath(location) and not _is_remote(location):
        raise ArgumentError(f"{location} is no local path, and Orbax does not know its scheme.")
    if _is_remote(location):
        return epath.Path(location)
    return epath.Path(os.path.realpath(os.path.expanduser(location)))


def _beside(path: epath.Path, role: str) -> epath.Path:
    return path.parent / f".{path.name}.compat-{role}"


def _is_vacant(path: epath.Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"The checkpoint's path cannot be used: {error}") from error


@_explained()
def find(location: Location) -> epath.Path:
    path = _absolute(location)
    if _is_vacant(path) and is_checkpoint(earlier := _beside(path, "old")):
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
        if is_checkpoint(candidate):
            return candidate
    inside = sorted(
        child.name
        for child in path.iterdir()
        if is_checkpoint(child) or (child.is_dir() and (child / "_CHECKPOINT_METADATA").exists())
    )
    if inside:
        inside.sort(key=len)  # so that steps are in the order of their numbers
        raise CheckpointError(
            f"{path} is no checkpoint itself. Pass one of those in it: {', '.join(inside[-12:])}."
        )
    raise CheckpointError(
        f"{path} is not an Orbax checkpoint, or is an incomplete one: it has no `_METADATA` file."
    )


@_explained()
def write(location: Location, tree: dict[str, Any], overwrite: bool) -> None:
    path = _absolute(location)
    new, old = _beside(path, "new"), _beside(path, "old")
    is_first = jax.process_index() == 0
    if is_first and old.exists() and _is_vacant(path):  # killed between the two renames below
        path.rmtree(missing_ok=True)
        old.rename(path)
    orbax_files.wait_for_all_processes("recovered")
    exists = path.exists()
    if not _is_vacant(path):
        _check_replaceable(path, overwrite)
    if exists and _is_remote(location):
        raise CheckpointError(
            f"{path} exists, and cannot be replaced safely there. Use a new path."
        )
    orbax_files.wait_for_all_processes("checked")
    if is_first and not _is_remote(location):
        for leftover in (new, old, *orbax_files.unfinished(path), *orbax_files.unfinished(new)):
            leftover.rmtree(missing_ok=True)
    orbax_files.wait_for_all_processes("cleared")
    if not exists:
        orbax_files.write(path, tree)
        return
    orbax_files.write(new, tree)
    if is_first:
        path.rename(old)
        new.rename(path)
        old.rmtree()
    orbax_files.wait_for_all_processes("replaced")


def _check_replaceable(path: epath.Path, overwrite: bool) -> None:
    if not is_checkpoint(path):
        raise CheckpointError(
            f"{path} exists and is not a checkpoint, so it is never replaced. Use another path."
        )
    if not overwrite:
        raise CheckpointError(f"{path} exists. Use another path, or pass `overwrite=True`.")
