"""Fit the edit of an expression to the text around it, so that no rule has to."""

from collections.abc import Iterable, Iterator

from compat._tools.migrate.editing.edits import Edit
from compat._tools.syntax.source import Source


def fitted(source: Source, edits: Iterable[Edit]) -> Iterator[Edit]:
    started = set()
    for span, text in edits:
        start, end = span
        # In `return(a or b).name`, a new first word would join the keyword.
        follows_word = start.offset and source.character(start.moved(-1)).isalnum()
        if follows_word and text[:1].isidentifier() and start not in started:
            text = f" {text}"
        started.add(start)
        # A comment in an expression stands within brackets, where a line may end anywhere.
        for line in reversed(range(start.line, end.line)):
            if (comment := source.comment(line)) and comment.string not in text:
                below = source.lines[line]
                text = f"  {comment.string}\n{below[: len(below) - len(below.lstrip())]}{text}"
        yield Edit(span, text)
