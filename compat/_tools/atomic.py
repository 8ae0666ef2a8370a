"""Replace a file's content in one step."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from compat._tools.errors import ToolError


def write_atomically(path: Path, content: bytes) -> None:
    """Leave `path` with its old content or all of the new. Its mode and any symlink stay."""
    target = path.resolve()
    exists = target.exists()
    if exists and not target.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    if exists and not os.access(target, os.W_OK):
        # A rename would get past the file's own permissions.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    temporary = target.with_name(f".compat-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as stream:
            if exists:
                _copy_owner_and_mode(target, temporary)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def is_replaceable(path: Path) -> bool:
    """Whether the permissions of the file and of its folder let `write_atomically` do it."""
    target = path.resolve()
    return all(os.access(each, os.W_OK) for each in (target, target.parent))


def _copy_owner_and_mode(source: Path, destination: Path) -> None:
    if hasattr(os, "chown"):
        status = source.stat()
        with contextlib.suppress(PermissionError):  # Only root may give a file away.
            os.chown(destination, status.st_uid, status.st_gid)
    shutil.copymode(source, destination)


def require_writable(path: Path, what: str, is_earlier_one: Callable[[BinaryIO], bool]) -> None:
    """Before a run, which may take hours. Only an empty file or an earlier one is replaced."""
    try:
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            cause = "it is a folder" if path.is_dir() else "its folder is missing or read-only"
            raise OSError(errno.EINVAL, cause)
        if path.exists() and not path.is_file():
            raise OSError(errno.EINVAL, "it is no regular file")
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if not is_earlier_one(file):
                    raise ToolError(f"{path} exists and is no {what}, so it is not overwritten")
    except OSError as error:
        raise ToolError(f"{path}: cannot write the {what}: {error.strerror}") from error
