"""Replacements of spans of text, which leave every other character as it is."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from compat._tools.syntax.source import NEWLINE, Position, SourceError, Span

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class Edit(NamedTuple):
    span: Span
    text: str
    """Its line breaks are written as those of the line where the span starts."""


def insertion(position: Position, text: str) -> Edit:
    return Edit(Span(position, position), text)


def split_lines(text: str) -> list[str]:
    """Python's lines, with their endings. `str.splitlines` also splits at form feeds."""
    return _LINE.findall(text)


def apply_edits(text: str, edits: Iterable[Edit], first_line: int = 1) -> str:
    """Insertions at one position keep their order."""
    line_starts = [0, *(match.end() for match in NEWLINE.finditer(text)), len(text)]
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: edit.span):
        start, end = (line_starts[p.line - first_line] + p.offset for p in edit.span)
        if start < done:
            raise SourceError(f"two rewrites overlap on line {edit.span.start.line}")
        newline = NEWLINE.search(text, start) or NEWLINE.search(text)
        pieces += [text[done:start], edit.text.replace("\n", newline[0] if newline else "\n")]
        done = end
    return "".join([*pieces, text[done:]])


def line_after_edits(position: Position, edits: Iterable[Edit]) -> int:
    """The line to which the character at `position` moves."""
    return position.line + sum(
        edit.text.count("\n") - (edit.span.end.line - edit.span.start.line)
        for edit in edits
        if edit.span.end <= position
    )
