"""What migrate needs of a file, and the plain Python file."""

import difflib
from collections.abc import Sequence
from typing import Protocol

from compat._tools.migrate.editing.edits import Edit, apply_edits, line_after_edits, split_lines
from compat._tools.syntax.source import Position, SourceError, decode


class Document(Protocol):
    code: str
    """The file's Python, as one module."""
    hidden_code: str
    """Code that runs too, but that rules cannot see: a notebook's magics."""
    unread: list[str]
    """Why each part that may need migrating is missing from `code`."""

    def edited(self, edits: Sequence[Edit]) -> bytes:
        """The file's content after `edits` to `code`."""

    def diff(self, name: str, edits: Sequence[Edit]) -> bytes: ...

    def label(self, position: Position, edits: Sequence[Edit]) -> str:
        """How to tell a user where `position` is, after `edits`."""


class PythonFile:
    hidden_code = ""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self.unread: list[str] = []
        self.code, self._encoding = decode(content)
        if self.code.encode(self._encoding) != content:
            raise SourceError(f"would not keep its bytes when written again as {self._encoding}")

    def edited(self, edits: Sequence[Edit]) -> bytes:
        return apply_edits(self.code, edits).encode(self._encoding)

    def diff(self, name: str, edits: Sequence[Edit]) -> bytes:
        return unified_diff(name, self._content, self.edited(edits))

    def label(self, position: Position, edits: Sequence[Edit]) -> str:
        return str(line_after_edits(position, edits))


def unified_diff(name: str, old: bytes, new: bytes) -> bytes:
    """In the file's own encoding and line endings, so that `patch` takes it."""
    # Latin-1 maps each byte to one character and back.
    old_lines, new_lines = (split_lines(content.decode("latin-1")) for content in (old, new))
    name = name.encode(errors="surrogateescape").decode("latin-1")
    return "".join(
        line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(old_lines, new_lines, name, name)
    ).encode("latin-1")
