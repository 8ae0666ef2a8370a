"""`f"{x = }"` prints its own code as a label. An edit inside it must not change what is printed."""

import ast
import bisect
import sys
import tokenize
from collections.abc import Iterator, Sequence

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Source, remembered
from compat._tools.syntax.tree import SourceError

_FIELDS: set[type[ast.FormattedValue]] = {
    ast.FormattedValue,
    getattr(ast, "Interpolation", ast.FormattedValue),  # of a t-string, from Python 3.14
}


def keep_labels(source: Source, edits: Sequence[Edit]) -> Iterator[Edit]:
    """Such a field becomes `x = {x!r}`. These edits go after the others at the same position."""
    starts = sorted(edit.span.start for edit in edits)
    for field in (node for cls in _FIELDS if edits for node in source.nodes(cls)):
        start, end = _code_span(source, field.value)
        equals = source.next_token(end)
        is_edited = bisect.bisect_left(starts, start) < bisect.bisect(starts, end)
        if not is_edited or source.character(equals) != "=":
            continue
        brace, rest = source.previous_character(start), source.next_token(equals.moved(1))
        label = source.between(brace.moved(1), rest)
        if source.character(brace.moved(-1)) == "\\":  # It would escape the label's first letter.
            raise SourceError(f"has a backslash before a field with `=`, on line {brace.line}")
        yield insertion(brace, _as_literal(source, field, label))
        yield Edit(Span(end, rest), "!r" if source.character(rest) == "}" else "")


def _code_span(source: Source, value: ast.expr) -> Span:
    start, end = span = source.outer_span(value)
    if sys.version_info < (3, 12) and isinstance(value, ast.Tuple | ast.GeneratorExp):
        # The parser put parentheses in the place of the characters around it.
        return Span(start.moved(1), end.moved(-1)) if source.character(start) != "(" else span
    return span


def _as_literal(source: Source, field: ast.FormattedValue, label: str) -> str:
    string = source.parent(field)
    is_in_format = getattr(source.parent(string), "format_spec", None) is string
    # From Python 3.12, code may hold what would end the string or escape from it.
    if sys.version_info >= (3, 12) and (quote := _quotes(source).get(source.span(field).start)):
        endings = [quote, "\\", "\n"] if len(quote) == 1 else [quote, "\\"]
        if is_in_format or any(ending in label for ending in endings):
            return f"{{{label!r}}}"
    return label.replace("{", "{{").replace("}", "}}")


@remembered
def _quotes(source: Source) -> dict[Position, str]:
    """For each brace in an f-string, the quotes of that string."""
    found, open_strings = {}, []
    for token in source.tokens():
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            open_strings.append(token.string.lstrip("fFrRtT"))
        elif kind.endswith("STRING_END"):
            open_strings.pop()
        elif open_strings and token.string == "{":
            found[Position(*token.start)] = open_strings[-1]
    return found
