"""What migrate needs of a file, and the plain Python file."""

from collections.abc import Callable, Sequence
from typing import Protocol

from compat._tools.migrate.editing.edits import Edit, apply_edits, lines_after
from compat._tools.syntax.positions import Position
from compat._tools.syntax.tree import SourceError, decode


class Document(Protocol):
    code: str
    """The file's Python, as one module."""
    hidden_code: str
    """Code that runs too, but that rules cannot see: a notebook's magics."""
    unread: list[str]
    """Why each part that may need migrating is missing from `code`."""

    def edited(self, edits: Sequence[Edit]) -> bytes:
        """The file's content after `edits` to `code`."""

    def places(self, edits: Sequence[Edit]) -> Callable[[Position], str]:
        """How to tell a user where a position is, after `edits`."""


class PythonFile:
    hidden_code = ""

    def __init__(self, content: bytes) -> None:
        self.unread: list[str] = []
        self.code, self._encoding = decode(content)
        if self.code.encode(self._encoding) != content:
            raise SourceError(f"would not keep its bytes when written again as {self._encoding}")

    def edited(self, edits: Sequence[Edit]) -> bytes:
        return apply_edits(self.code, edits).encode(self._encoding)

    def places(self, edits: Sequence[Edit]) -> Callable[[Position], str]:
        line_of = lines_after(edits)
        return lambda position: str(line_of(position))
