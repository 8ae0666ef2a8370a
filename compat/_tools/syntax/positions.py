"""Where nodes and comments stand in the text."""

import ast
import bisect
import functools
import io
import itertools
import re
import tokenize
import warnings
from typing import NamedTuple

from compat._tools.syntax.tree import NEWLINE, Located, SourceError, Tree

_BLANK = " \t\f\\"
_INDENT = re.compile(r"[ \t\f]*")
_GAP = re.compile(r"[ \t\f\\]*(?:#.*)?")


class Position(NamedTuple):
    line: int
    """From 1."""
    offset: int
    """In characters from 0."""

    def moved(self, characters: int) -> "Position":
        return Position(self.line, self.offset + characters)


class Span(NamedTuple):
    start: Position
    end: Position


class PlacedTree(Tree):
    """A tree with its text. `ast` counts UTF-8 bytes, and knows no comments or parentheses."""

    def __init__(self, text: str) -> None:
        self.code = NEWLINE.sub("\n", text)
        super().__init__(self.code)
        self.lines = self.code.split("\n")
        self._byte_ends: dict[int, list[int]] = {}

    def position(self, line: int, byte: int) -> Position:
        text = self.lines[line - 1]
        if text.isascii():
            return Position(line, byte)
        if line not in self._byte_ends:
            self._byte_ends[line] = list(itertools.accumulate(len(c.encode()) for c in text))
        return Position(line, bisect.bisect(self._byte_ends[line], byte))

    def span(self, node: Located) -> Span:
        """Without parentheses around it. Those of a tuple or a generator are a part of it."""
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = self.position(node.lineno, node.col_offset)
        return Span(start, self.position(node.end_lineno, node.end_col_offset))

    def outer_span(self, node: ast.expr) -> Span:
        """With the parentheses around it."""
        spans = [self.span(node)]
        while self.character(closing := self.next_token(spans[-1].end)) == ")":
            opening = self.previous_character(spans[-1].start)
            if self.character(opening) != "(":
                break
            spans.append(Span(opening, closing.moved(1)))
        return spans[-2] if spans[1:] and self._ends_a_list(node, spans[-1].end) else spans[-1]

    def _ends_a_list(self, node: ast.expr, end: Position) -> bool:
        """As the last parenthesis of `f(node)` and of `class C(node)` does."""
        owner = self.parent(node)
        if isinstance(owner, ast.ClassDef):
            return self.character(self.next_token(end)) == ":"
        return isinstance(owner, ast.Call) and self.span(owner).end == end

    def needs_parentheses(self, node: ast.expr) -> bool:
        """Whether it cannot be an argument as it is written, or not one of several."""
        span = self.span(node)
        if isinstance(node, ast.GeneratorExp):
            return self._ends_a_list(node, span.end)
        if isinstance(node, ast.Tuple) and node.elts:
            return self.outer_span(node.elts[0]).start == span.start
        return isinstance(node, ast.Yield | ast.YieldFrom) and self.outer_span(node) == span

    def name_position(self, node: Located) -> Position:
        """Where a name starts, or the last part of a dotted name."""
        start, end = self.span(node)
        return end.moved(-len(node.attr)) if isinstance(node, ast.Attribute) else start

    def text(self, node: ast.expr) -> str:
        """The expression as it is written."""
        return self.between(*self.outer_span(node))

    def between(self, start: Position, end: Position) -> str:
        if start.line == end.line:
            return self.lines[start.line - 1][start.offset : end.offset]
        first, *middle, last = self.lines[start.line - 1 : end.line]
        return "\n".join([first[start.offset :], *middle, last[: end.offset]])

    def character(self, position: Position) -> str:
        return self.between(position, position.moved(1))

    def indent_before(self, position: Position) -> str | None:
        """None unless the line has only whitespace up to there."""
        line = self.lines[position.line - 1]
        indent = _INDENT.fullmatch(line, 0, position.offset)
        return indent[0] if indent else None

    def next_token(self, position: Position) -> Position:
        """Past whitespace, line breaks and comments. `position` is in no string."""
        line, offset = position
        while True:
            gap = _GAP.match(self.lines[line - 1], offset)
            assert gap is not None
            if gap.end() < len(self.lines[line - 1]) or line == len(self.lines):
                return Position(line, gap.end())
            line, offset = line + 1, 0

    def previous_character(self, position: Position) -> Position:
        """The same, backwards."""
        line, offset = position
        while True:
            text = self.lines[line - 1]
            while offset and text[offset - 1] in _BLANK:
                offset -= 1
            if offset or line == 1:
                return Position(line, max(offset - 1, 0))
            line -= 1
            comment = self.comment(line)
            offset = comment.start[1] if comment else len(self.lines[line - 1])

    def comment(self, line: int) -> tokenize.TokenInfo | None:
        return self._comments.get(line) if "#" in self.lines[line - 1] else None

    def comments_within(self, node: Located) -> list[str]:
        start, end = self.span(node)
        return [c.string for line in range(start.line, end.line) if (c := self.comment(line))]

    @functools.cached_property
    def _comments(self) -> dict[int, tokenize.TokenInfo]:
        return {token.start[0]: token for token in self.tokens() if token.type == tokenize.COMMENT}

    def tokens(self) -> list[tokenize.TokenInfo]:
        """As slow as the parser, and needed for few files."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return list(tokenize.generate_tokens(io.StringIO(self.code).readline))
        except (tokenize.TokenError, SyntaxError) as error:
            raise SourceError(f"cannot be split into tokens: {error}") from error
