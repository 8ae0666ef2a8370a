"""Write all of the files or none.

A process of its own does it, so that it goes on if the command is killed. If that process fails
or is killed, the command puts the old contents back.
"""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from compat._tools.atomic import is_replaceable, write_atomically
from compat._tools.errors import ToolError
from compat._tools.migrate.files.interrupts import uninterrupted

Changes = dict[str, tuple[bytes, bytes]]
"""For each file, its old content and the new."""


def require_writable(names: list[str]) -> None:
    for name in names:
        if not is_replaceable(Path(name)):
            raise ToolError(f"{name} cannot be written: the file or its folder is read-only")


def write_all(changes: Changes) -> None:
    require_writable(list(changes))
    with uninterrupted():
        answer = subprocess.run(
            [sys.executable, "-m", __name__],
            input=msgspec.msgpack.encode(changes),
            capture_output=True,
            start_new_session=True,
        )
        if answer.returncode:
            _put_back(changes)
            cause = os.fsdecode(answer.stderr).strip() or "the process that writes was killed"
            raise ToolError(f"nothing was changed: {cause}")


def _write(changes: Changes) -> str | None:
    """Gives the cause of a failure."""
    try:
        for name, (old, _) in changes.items():
            if Path(name).read_bytes() != old:
                return f"{name} was changed by something else during the run"
        for name, (_, new) in changes.items():
            write_atomically(Path(name), new)
    except OSError as error:
        _put_back(changes)
        return f"{name}: {error.strerror}"
    return None


def _put_back(changes: Changes) -> None:
    for name, (old, new) in changes.items():
        if os.path.isfile(name) and Path(name).read_bytes() == new:
            write_atomically(Path(name), old)


if __name__ == "__main__":
    sys.exit(_write(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Changes)))
