"""Replacements of spans of text, which leave every other character as it is."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.tree import SourceError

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
    lines = split_lines(text)
    starts = [0, *itertools.accumulate(map(len, lines)), len(text)]
    endings = [line[len(line.rstrip("\r\n")) :] for line in (*lines, "")]
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: edit.span):
        start, end = (starts[p.line - first_line] + p.offset for p in edit.span)
        if start < done:
            raise SourceError(f"two rewrites overlap on line {edit.span.start.line}")
        newline = endings[edit.span.start.line - first_line] or endings[0] or "\n"
        pieces += [text[done:start], edit.text.replace("\n", newline)]
        done = end
    return "".join([*pieces, text[done:]])


def position_after(edits: Iterable[Edit], position: Position) -> Position:
    """Where the character at `position` moves. One that is replaced moves to the new text."""
    for (start, end), text in sorted(edits, key=lambda edit: edit.span)[::-1]:
        if start <= position < end:
            position = start
        elif end <= position:
            *above, last = text.split("\n")
            tail = Position(start.line + len(above), len(last) + (0 if above else start.offset))
            shift = tail.offset - end.offset if position.line == end.line else 0
            position = Position(position.line + tail.line - end.line, position.offset + shift)
    return position


def lines_after(edits: Iterable[Edit]) -> Callable[[Position], int]:
    """Gives the line to which the character at a position moves."""
    ordered = sorted(edits, key=lambda edit: edit.span.end)
    gains = (text.count("\n") - (end.line - start.line) for (start, end), text in ordered)
    shifts = [0, *itertools.accumulate(gains)]
    return lambda at: at.line + shifts[bisect.bisect(ordered, at, key=lambda edit: edit.span.end)]
