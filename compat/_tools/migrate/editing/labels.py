"""`f"{x = }"` prints its own code as a label. An edit inside it must not change what is printed."""

import ast
import bisect
import sys
import tokenize
from collections.abc import Iterator, Sequence

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Source, remembered


def keep_labels(source: Source, edits: Sequence[Edit]) -> Iterator[Edit]:
    """Such a field becomes `x = {x!r}`. These edits go after the others at the same position."""
    starts = sorted(edit.span.start for edit in edits)
    for field in source.nodes(ast.FormattedValue) if edits else ():
        start, end = _code_span(source, field.value)
        equals = source.next_token(end)
        is_edited = bisect.bisect_left(starts, start) < bisect.bisect(starts, end)
        if not is_edited or source.character(equals) != "=":
            continue
        brace, rest = source.previous_character(start), source.next_token(equals.moved(1))
        label = source.between(brace.moved(1), rest)
        yield insertion(brace, _as_literal(source, field, label))
        yield Edit(Span(end, rest), "!r" if source.character(rest) == "}" else "")


def _code_span(source: Source, value: ast.expr) -> Span:
    start, end = span = source.outer_span(value)
    if sys.version_info < (3, 12) and isinstance(value, ast.Tuple | ast.GeneratorExp):
        # The parser put parentheses in the place of the characters around it.
        return Span(start.moved(1), end.moved(-1)) if source.character(start) != "(" else span
    return span


def _as_literal(source: Source, field: ast.FormattedValue, label: str) -> str:
    is_in_format = isinstance(source.parent(source.parent(field)), ast.FormattedValue)
    # From Python 3.12, code may hold what would end the string or escape from it.
    quote = _quotes(source).get(source.span(field).start) if sys.version_info >= (3, 12) else None
    if quote and (is_in_format or quote in label or not set(label).isdisjoint("\\\n")):
        return f"{{{label!r}}}"
    return label.replace("{", "{{").replace("}", "}}")


@remembered
def _quotes(source: Source) -> dict[Position, str]:
    """For each brace in an f-string, the character that the string is quoted with."""
    found, open_strings = {}, []
    for token in source.tokens():
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            open_strings.append(token.string[-1])
        elif kind.endswith("STRING_END"):
            open_strings.pop()
        elif open_strings and token.string == "{":
            found[Position(*token.start)] = open_strings[-1]
    return found
