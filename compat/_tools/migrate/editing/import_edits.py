"""Edits that add and remove import statements, or some of their names. Comments stay."""

import ast
import itertools
from collections.abc import Iterator

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Source

Import = ast.Import | ast.ImportFrom


def insert_before(source: Source, anchor: ast.stmt, statements: list[str]) -> Edit:
    start = source.span(anchor).start
    if decorators := getattr(anchor, "decorator_list", None):
        start = source.previous_character(source.outer_span(decorators[0]).start)
    return insertion(start, _separator(source, start).join([*statements, ""]))


def _separator(source: Source, start: Position) -> str:
    indent = source.indent_before(start)
    return "; " if indent is None else f"\n{indent}"


def replace_statement(source: Source, node: Import, statements: list[str]) -> Edit:
    start, end = span = source.span(node)
    separator = _separator(source, start)
    kept = "".join(text + separator for text in source.comments_within(node) if separator != "; ")
    if statements:
        return Edit(span, kept + separator.join(statements))
    line = source.lines[end.line - 1]
    rest = line[end.offset :].lstrip("; \t")
    shares_its_line = separator == "; " or rest[:1] not in ("", "#")
    if shares_its_line or _may_empty_block(source, node):
        return Edit(span, kept + "pass")
    if kept or rest:
        return Edit(Span(start, Position(end.line, len(line))), (kept + rest).rstrip())
    return Edit(Span(Position(start.line, 0), Position(end.line + 1, 0)), "")


def _may_empty_block(source: Source, node: Import) -> bool:
    block = source.block(node)
    is_first = block[0] is node and block is not source.module.body
    return is_first and all(isinstance(statement, Import) for statement in block)


def remove_aliases(source: Source, node: Import, unused: list[ast.alias]) -> Iterator[Edit]:
    """Some of them. Each goes with the comma after it, but the last ones with that before them."""
    last_kept = [alias for alias in node.names if alias not in unused][-1]
    tail = node.names[node.names.index(last_kept) + 1 :]
    if source.character(source.span(node).end.moved(-1)) == ")":  # Here a comma may end the list.
        tail = [alias for alias in tail if alias.end_lineno == last_kept.end_lineno]
    if tail:
        yield Edit(Span(source.span(last_kept).end, source.span(tail[-1]).end), "")
    parts = (part for alias in unused if alias not in tail for part in _with_comma(source, alias))
    for number, group in itertools.groupby(parts, lambda part: part.start.line):
        removed = list(group)
        size = sum(end.offset - start.offset for start, end in removed)
        if size == len(source.lines[number - 1].lstrip()):  # all of the line
            removed = [Span(Position(number, 0), Position(number + 1, 0))]
        yield from (Edit(part, "") for part in removed)


def _with_comma(source: Source, alias: ast.alias) -> list[Span]:
    """And with the spaces after either. They may be on different lines."""

    def with_spaces(start: Position, end: Position) -> Span:
        line = source.lines[end.line - 1]
        return Span(start, Position(end.line, len(line) - len(line[end.offset :].lstrip())))

    start, end = source.span(alias)
    after = source.next_token(end)
    comma = [with_spaces(after, after.moved(1))] if source.character(after) == "," else []
    return [with_spaces(start, end), *comma]
