"""File locks. The system releases one when its process dies, so a killed job blocks nobody."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

import portalocker
from etils import epath

from compat_engine.errors import CheckpointError

PREFIX = ".compat-"
"""What starts so in a folder is ours, and no part of a checkpoint."""
_WRITER, _READERS = f"{PREFIX}writer.lock", f"{PREFIX}readers.lock"


@contextlib.contextmanager
def _locked(file: epath.Path, flags: portalocker.LockFlags) -> Iterator[IO[bytes]]:
    with open(file, "rb" if flags == portalocker.LOCK_SH else "ab") as stream:
        try:
            portalocker.lock(stream, flags)
        except portalocker.AlreadyLocked:
            raise
        except portalocker.LockException:  # this file system has no locks
            yield stream
            return
        try:
            yield stream
        finally:
            portalocker.unlock(stream)  # a forked data loader has the file open too


def busy(folder: epath.Path) -> CheckpointError:
    return CheckpointError(
        f"Another job or thread is saving to {folder}, so this save is refused. Give each a path "
        "of its own, or try again."
    )


def _is_at(stream: IO[bytes], file: epath.Path) -> bool:
    try:
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(file))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def only_writer(folder: epath.Path, final: epath.Path) -> Iterator[None]:
    """For the whole of a save, in which the folder may move to `final`. A second one is refused."""
    with contextlib.ExitStack() as held:
        try:
            flags = portalocker.LOCK_EX | portalocker.LOCK_NB
            stream = held.enter_context(_locked(folder / _WRITER, flags))
        except portalocker.AlreadyLocked:
            raise busy(final) from None
        if not _is_at(stream, folder / _WRITER):  # the last holder has just removed it
            raise busy(final)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # one that stays does no harm
                if _is_at(stream, final / _WRITER):
                    os.remove(final / _WRITER)


def no_readers(folder: epath.Path) -> contextlib.AbstractContextManager[object]:
    """For the moment in which one checkpoint gives way to another."""
    return _locked(folder / _READERS, portalocker.LOCK_EX)


def has_readers_lock(folder: epath.Path) -> bool:
    """It is there once `save` has changed the folder. A reader never writes it."""
    return bool((folder / _READERS).exists())


def reader(folder: epath.Path) -> contextlib.AbstractContextManager[object]:
    return _locked(folder / _READERS, portalocker.LOCK_SH)
