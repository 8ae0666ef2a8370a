"""Get the standard streams back from the program, whatever it has done with them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def lent_streams(*, hide_output: bool) -> Iterator[None]:
    """With `hide_output`, the program's stdout goes to stderr."""
    stdout, stderr = sys.stdout, sys.stderr
    encodings = stdout.encoding, stderr.encoding
    saved = {number: os.dup(number) for number in (1, 2)}
    if hide_output:
        os.dup2(2, 1)
    try:
        yield
    finally:
        for stream in (stdout, stderr, sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)
        sys.stdout = stdout if _is_intact(stdout, sys.stdout) else _reopen(1, encodings[0])
        sys.stderr = stderr if _is_intact(stderr, sys.stderr) else _reopen(2, encodings[1])


def _is_intact(ours: TextIO, current: TextIO) -> bool:
    """A stream in the place of ours may share its buffer, and close that when it is collected."""
    try:
        return current is ours and not ours.closed
    except ValueError:  # detached
        return False


def _reopen(number: int, encoding: str) -> TextIO:
    return os.fdopen(number, "w", 1, encoding, "backslashreplace", closefd=False)
