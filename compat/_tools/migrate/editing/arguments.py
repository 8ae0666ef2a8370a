"""Edits that add arguments to a call, in the call's own layout."""

import ast
from collections.abc import Collection, Iterator, Sequence

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import in_source_order

Item = ast.expr | ast.keyword


def argument_span(source: Source, argument: Item) -> Span:
    return source.outer_span(argument) if isinstance(argument, ast.expr) else source.span(argument)


def append_arguments(source: Source, call: ast.Call, arguments: Sequence[str]) -> Iterator[Edit]:
    closing, added = source.span(call).end.moved(-1), ", ".join(arguments)
    if not (given := arguments_in_order(call)):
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
    first = arguments_in_order(call)[0]
    start, end = argument_span(source, first)
    indent = source.indent_before(start)
    if _is_bare_generator(source, first):
        yield from (insertion(start, f"({argument}, "), insertion(end, ")"))
    else:
        yield insertion(start, f"{argument}, " if indent is None else f"{argument},\n{indent}")


def remove_items(
    source: Source, items: Sequence[Item], removed: Collection[Item]
) -> Iterator[Edit]:
    """From the arguments of a call, or from a tuple. Comments stay."""
    kept = [item for item in items if item not in removed]
    for at, item in enumerate(items):
        if item not in removed:
            continue
        start, end = argument_span(source, item)
        comma = source.next_token(end)
        after = comma.moved(1) if source.character(comma) == "," else end
        rest = source.lines[after.line - 1][after.offset :]
        is_first_on_line = source.indent_before(start) is not None
        if is_first_on_line and not rest.strip():
            yield Edit(Span(Position(start.line, 0), Position(after.line + 1, 0)), "")
        elif is_first_on_line or not kept or items.index(kept[-1]) > at:
            yield Edit(Span(start, after.moved(len(rest) - len(rest.lstrip()))), "")
        else:
            yield Edit(Span(source.previous_character(start), end), "")


def name_argument(source: Source, argument: ast.expr, name: str) -> Edit:
    return insertion(source.outer_span(argument).start, f"{name}=")


def arguments_in_order(call: ast.Call) -> list[Item]:
    return in_source_order([*call.args, *call.keywords])


def _is_bare_generator(source: Source, argument: ast.AST) -> bool:
    """It shares the call's parentheses, which it may only while it is the sole argument."""
    return isinstance(argument, ast.GeneratorExp) and source.needs_parentheses(argument)
