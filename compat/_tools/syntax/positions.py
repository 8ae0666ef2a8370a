"""Where nodes are in the text. LibCST finds that out by printing them, at four times the cost of
parsing, so only the statements that are asked about get printed."""

import bisect
from typing import NamedTuple

import libcst as cst
from libcst import metadata

from compat._tools.syntax.tree import Tree


class Position(NamedTuple):
    line: int
    """From 1."""
    offset: int
    """In characters from 0."""


class Span(NamedTuple):
    start: Position
    end: Position


class Positions:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._statements = sorted(tree.lines, key=self._first_line)
        self._ranges: dict[cst.CSTNode, tuple[metadata.CodeRange, int]] = {}
        """Each with the number to add to its lines."""
        self._printed: dict[int, str] = {}

    def span(self, node: cst.CSTNode) -> Span:
        if node not in self._ranges:
            holders = (n for n in (node, *self._tree.ancestors(node)) if n in self._tree.lines)
            module, shift = self._isolated(next(holders, None))
            wrapper = metadata.MetadataWrapper(module, unsafe_skip_copy=True)
            ranges = wrapper.resolve(metadata.PositionProvider)
            self._ranges.update((inner, (found, shift)) for inner, found in ranges.items())
        found, shift = self._ranges[node]
        return Span(*(Position(p.line + shift, p.column) for p in (found.start, found.end)))

    def printed_line(self, line: int) -> str | None:
        """The line as LibCST prints it, or None past the end."""
        if line not in self._printed:
            statement = self._statement_at(line)
            module, shift = self._isolated(statement)
            self._printed.update(
                (number, text)
                for number, text in enumerate(module.code.split("\n"), 1 + shift)
                if statement is None or number in self._tree.lines[statement]
            )
        return self._printed.get(line)

    def _first_line(self, statement: cst.CSTNode) -> int:
        return self._tree.lines[statement].start

    def _statement_at(self, line: int) -> cst.CSTNode | None:
        """The innermost one."""
        started = bisect.bisect(self._statements, line, key=self._first_line)
        if not started:
            return None
        last = self._statements[started - 1]
        around = (last, *self._tree.ancestors(last))
        return next((node for node in around if line in self._tree.lines.get(node, ())), None)

    def _isolated(self, statement: cst.CSTNode | None) -> tuple[cst.Module, int]:
        """A module that prints the statement at its own columns, and by how many lines too early.

        For None, the whole module.
        """
        module = self._tree.module
        if statement is None:
            return module, 0
        assert isinstance(statement, cst.SimpleStatementLine | cst.BaseCompoundStatement)
        shift = self._first_line(statement) - 1
        indents = [
            module.default_indent if block.indent is None else block.indent
            for block in self._tree.ancestors(statement)
            if isinstance(block, cst.IndentedBlock | cst.Match)
        ]
        if indents:
            block = cst.IndentedBlock([statement], indent="".join(reversed(indents)))
            statement, shift = cst.If(cst.Name("True"), block), shift - 1
        return cst.Module([statement], default_indent=module.default_indent), shift
