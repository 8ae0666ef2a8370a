"""Edits that add arguments to a call, in the call's own layout."""

import ast
from collections.abc import Iterator, Sequence

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import in_source_order


def argument_span(source: Source, argument: ast.expr | ast.keyword) -> Span:
    return source.outer_span(argument) if isinstance(argument, ast.expr) else source.span(argument)


def append_arguments(source: Source, call: ast.Call, arguments: Sequence[str]) -> Iterator[Edit]:
    closing, added = source.span(call).end.moved(-1), ", ".join(arguments)
    if not (given := _arguments(call)):
        yield insertion(closing, added)
        return
    start, end = argument_span(source, given[-1])
    after, indent = source.next_token(end), source.indent_before(start)
    if _is_bare_generator(source, given[-1]):
        yield from (insertion(start, "("), insertion(end, f", {added})"))
    elif source.character(after) == "," and indent is not None and after.line < closing.line:
        lines = "".join(f"{indent}{argument},\n" for argument in arguments)
        yield insertion(Position(after.line + 1, 0), lines)
    else:
        yield insertion(end, f", {added}")


def prepend_argument(source: Source, call: ast.Call, argument: str) -> Iterator[Edit]:
    first = _arguments(call)[0]
    start, end = argument_span(source, first)
    indent = source.indent_before(start)
    if _is_bare_generator(source, first):
        yield from (insertion(start, f"({argument}, "), insertion(end, ")"))
    else:
        yield insertion(start, f"{argument}, " if indent is None else f"{argument},\n{indent}")


def name_argument(source: Source, argument: ast.expr, name: str) -> Edit:
    return insertion(source.outer_span(argument).start, f"{name}=")


def _arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
    return in_source_order([*call.args, *call.keywords])


def _is_bare_generator(source: Source, argument: ast.AST) -> bool:
    """It shares the call's parentheses, which it may only while it is the sole argument."""
    return isinstance(argument, ast.GeneratorExp) and source.needs_parentheses(argument)
