"""Edits that add arguments to a call, in the call's own layout."""

from collections.abc import Iterator, Sequence

import libcst as cst

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.source import Position, Source


def append_arguments(source: Source, call: cst.Call, arguments: Sequence[str]) -> Iterator[Edit]:
    closing = source.span(call).end
    if not call.args:
        yield insertion(Position(closing.line, closing.offset - 1), ", ".join(arguments))
        return
    last = call.args[-1]
    start, end = source.span(last).start, source.outer_span(last.value).end
    yield from parenthesize_generator(source, last)
    indent = source.lines[start.line - 1][: start.offset]
    if isinstance(last.comma, cst.Comma) and not indent.strip():
        comma_line = source.span(last.comma).start.line
        if comma_line < closing.line:
            lines = "".join(f"{indent}{argument},\n" for argument in arguments)
            yield insertion(Position(comma_line + 1, 0), lines)
            return
    yield insertion(end, "".join(f", {argument}" for argument in arguments))


def prepend_argument(source: Source, call: cst.Call, argument: str) -> Iterator[Edit]:
    first = call.args[0]
    start = source.span(first).start
    indent = source.lines[start.line - 1][: start.offset]
    yield insertion(start, f"{argument}, " if indent.strip() else f"{argument},\n{indent}")
    yield from parenthesize_generator(source, first)


def parenthesize_generator(source: Source, argument: cst.Arg) -> Iterator[Edit]:
    """A generator may go without parentheses only while it is the sole argument."""
    if isinstance(argument.value, cst.GeneratorExp) and not argument.value.lpar:
        start, end = source.span(argument.value)
        yield from (insertion(start, "("), insertion(end, ")"))
