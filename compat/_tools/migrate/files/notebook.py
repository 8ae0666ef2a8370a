"""A Jupyter notebook. Only the `source` of a changed cell is written again."""

import bisect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compat._tools.migrate.editing.edits import Edit, apply_edits, lines_after, split_lines
from compat._tools.migrate.files.magics import mask_magics, split_margins
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.tree import SourceError, describe_syntax_error

_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()
_USES_FLAX = re.compile(r"\b(compat|flax|nnx)\b")


@dataclass(frozen=True, eq=False)
class _Cell:
    index: int
    text: str
    lines: range
    """Its lines in `Notebook.code`."""
    margins: list[str]
    """What stands before each of them in `text`."""

    def own(self, edit: Edit) -> Edit:
        """As an edit to `text`."""
        span, text = edit
        newline = "\n" + self._margin(span.start)
        return Edit(Span(*map(self.shifted, span)), text.replace("\n", newline))

    def _margin(self, position: Position) -> str:
        return self.margins[position.line - self.lines.start] if position.line in self.lines else ""

    def shifted(self, position: Position) -> Position:
        return Position(position.line, position.offset + len(self._margin(position)))


class Notebook:
    """The code cells are read as one module, so an import in one serves those after it."""

    def __init__(self, content: bytes) -> None:
        self._encoding = json.detect_encoding(content)
        try:
            self._text = content.decode(self._encoding)
            texts = dict(_code_cells(json.loads(self._text)))
        except (ValueError, RecursionError) as error:
            raise SourceError(f"is not valid JSON: {error}") from error
        except (AttributeError, KeyError, TypeError) as error:
            raise SourceError("is not a notebook of format 4: no cells with a source") from error
        self._cells: list[_Cell] = []
        codes, magics = [], []
        self.unread: list[str] = []
        for index, text in texts.items():
            margins, code = split_margins(text)
            try:
                code, hidden = mask_magics(code)
            except SyntaxError as error:
                code, hidden = "\n" * code.count("\n"), text
                if _USES_FLAX.search(text):
                    self.unread.append(describe_syntax_error(error, f"cell {index + 1}, "))
            first = self._cells[-1].lines.stop if self._cells else 1
            self._cells.append(_Cell(index, text, range(first, first + len(margins)), margins))
            codes.append(code + "\n")
            magics.append(hidden + "\n")
        self.code, self.hidden_code = "".join(codes), "".join(magics)

    def edited(self, edits: Sequence[Edit]) -> bytes:
        text = self._text
        cells = list(_items(text, _member(text, slice(text.index("{"), len(text)), "cells")))
        pieces, done = [], 0
        for cell, own in self._by_cell(edits).items():
            span = _member(text, cells[cell.index], "source")
            source = apply_edits(cell.text, own, cell.lines.start)
            pieces += [text[done : span.start], _dump_like(text[span], source)]
            done = span.stop
        return "".join([*pieces, text[done:]]).encode(self._encoding)

    def places(self, edits: Sequence[Edit]) -> Callable[[Position], str]:
        moves = {cell: lines_after(own) for cell, own in self._by_cell(edits).items()}

        def place(position: Position) -> str:
            cell = self._cell_at(position)
            line = moves[cell](cell.shifted(position)) if cell in moves else position.line
            return f"cell {cell.index + 1}:{line - cell.lines.start + 1}"

        return place

    def _cell_at(self, position: Position) -> _Cell:
        started = bisect.bisect(self._cells, position.line, key=lambda cell: cell.lines.start)
        return self._cells[started - 1]

    def _by_cell(self, edits: Sequence[Edit]) -> dict[_Cell, list[Edit]]:
        found = defaultdict(list)
        for edit in sorted(edits, key=lambda edit: edit.span.start.line):
            cell = self._cell_at(edit.span.start)
            found[cell].append(cell.own(edit))
        return found


def _code_cells(notebook: Any) -> Iterator[tuple[int, str]]:
    kernel = notebook.get("metadata", {}).get("kernelspec") or {}
    if kernel.get("language", "python").lower().startswith("python"):
        for index, cell in enumerate(notebook["cells"]):
            if cell["cell_type"] == "code":
                yield index, "".join(cell["source"])


def _dump_like(old: str, source: str) -> str:
    """`source` as JSON in the layout of `old`, with unchanged lines escaped as they were."""
    ensure_ascii = old.isascii()
    if old.startswith('"'):
        return json.dumps(source, ensure_ascii=ensure_ascii)
    spans = list(_items(old, slice(0, len(old))))
    literals = {json.loads(old[span]): old[span] for span in spans}
    opening, closing = old[: spans[0].start], old[spans[-1].stop :]
    separator = old[spans[0].stop : spans[1].start] if len(spans) > 1 else "," + opening[1:]
    lines = [
        literals.get(line) or json.dumps(line, ensure_ascii=ensure_ascii)
        for line in split_lines(source)
    ]
    return opening + separator.join(lines) + closing


def _items(text: str, container: slice) -> Iterator[slice]:
    """The items of an array, or the keys and values of an object in turn. `text` is valid JSON."""
    position = container.start + 1
    while True:
        gap = _SEPARATORS.match(text, position)
        assert gap is not None
        if text[gap.end()] in "]}":
            return
        _, position = _DECODER.raw_decode(text, gap.end())
        yield slice(gap.end(), position)


def _member(text: str, container: slice, key: str) -> slice:
    """The value of `key` in an object."""
    parts = list(_items(text, container))
    return {json.loads(text[k]): v for k, v in zip(parts[::2], parts[1::2], strict=True)}[key]
