"""Print messages and progress."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO, TypeVar

from compat._tools.errors import EXIT_ERROR, ToolError

T = TypeVar("T")

MANY_FILES = 100


def say(message: str, stream: TextIO) -> None:
    """Print, even if the stream's encoding lacks a character of a path or of the user's code."""
    encoding = stream.encoding or "utf-8"
    with writing_to(stream):
        print(message.encode(encoding, "backslashreplace").decode(encoding), file=stream)


@contextlib.contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    """Flushes it. Raises ToolError if it takes no more, as after `| head`."""
    try:
        try:
            yield
        finally:
            stream.flush()
    except OSError as error:
        discard(stream.fileno())
        cause = "was closed" if isinstance(error, BrokenPipeError) else f"failed: {error.strerror}"
        raise ToolError(f"stopped, because the output {cause}") from None


def discard(descriptor: int) -> None:
    """What is still to be written there. Python would try again at exit, and complain."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def fail(error: ToolError) -> int:
    """Print it, and return the exit status."""
    with contextlib.suppress(ToolError):
        say(f"error: {error}", sys.stderr)
    return EXIT_ERROR


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def with_progress(items: Sequence[T], title: str, *, bar: bool = True) -> Iterator[T]:
    """A bar on a terminal. In a log, a line for each fifth of a large tree."""
    if bar and sys.stderr.isatty() and len(items) > 1:
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
            yield from shown.track(items, description=title)
        return
    for done, item in enumerate(items):
        if len(items) >= MANY_FILES and done % (len(items) // 5) == 0:
            say(f"{title}: {done} of {len(items)} files", sys.stderr)
        yield item
