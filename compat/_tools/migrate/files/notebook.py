"""A Jupyter notebook. Only the `source` of a changed cell is written again."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compat._tools.migrate.editing.edits import Edit, apply_edits, line_after_edits, split_lines
from compat._tools.migrate.files import json_spans
from compat._tools.migrate.files.document import unified_diff
from compat._tools.migrate.files.magics import mask_magics, split_margins
from compat._tools.syntax.source import Position, SourceError, Span

_USES_FLAX = re.compile(r"\b(compat|flax|nnx)\b")


@dataclass(frozen=True)
class _Cell:
    index: int
    text: str
    lines: range
    """Its lines in `Notebook.code`."""
    margins: list[str]
    """What stands before each of them in `text`."""

    def own(self, edits: Sequence[Edit]) -> list[Edit]:
        """The edits to this cell, as edits to `text`."""
        return [
            Edit(Span(*map(self.shifted, span)), text.replace("\n", "\n" + self._margin(span[0])))
            for span, text in edits
            if span.start.line in self.lines
        ]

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
        self.code = self.hidden_code = ""
        self.unread: list[str] = []
        for index, text in texts.items():
            margins, code = split_margins(text)
            try:
                code, hidden = mask_magics(code)
            except SyntaxError as error:
                code, hidden = "\n" * code.count("\n"), text
                if _USES_FLAX.search(text):
                    where = f"cell {index + 1}, line {error.lineno}"
                    self.unread.append(f"does not parse: {where}: {error.msg}")
            first = self._cells[-1].lines.stop if self._cells else 1
            self._cells.append(_Cell(index, text, range(first, first + len(margins)), margins))
            self.code += code + "\n"
            self.hidden_code += hidden + "\n"

    def edited(self, edits: Sequence[Edit]) -> bytes:
        text = self._text
        whole = slice(text.index("{"), len(text))
        cells = list(json_spans.items(text, json_spans.member(text, whole, "cells")))
        for cell, new in reversed(self._changed_cells(edits)):
            span = json_spans.member(text, cells[cell.index], "source")
            text = text[: span.start] + _dump_like(text[span], new) + text[span.stop :]
        return text.encode(self._encoding)

    def diff(self, name: str, edits: Sequence[Edit]) -> bytes:
        return b"".join(
            unified_diff(
                f"{name}:cell {cell.index + 1}",
                *(f"{text}\n".encode(errors="replace") for text in (cell.text, new)),
            )
            for cell, new in self._changed_cells(edits)
        )

    def label(self, position: Position, edits: Sequence[Edit]) -> str:
        cell = next(cell for cell in self._cells if position.line in cell.lines)
        line = line_after_edits(cell.shifted(position), cell.own(edits)) - cell.lines.start + 1
        return f"cell {cell.index + 1}:{line}"

    def _changed_cells(self, edits: Sequence[Edit]) -> list[tuple[_Cell, str]]:
        return [
            (cell, apply_edits(cell.text, own, cell.lines.start))
            for cell in self._cells
            if (own := cell.own(edits))
        ]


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
    spans = list(json_spans.items(old, slice(0, len(old))))
    literals = {json.loads(old[span]): old[span] for span in spans}
    opening, closing = old[: spans[0].start], old[spans[-1].stop :]
    separator = old[spans[0].stop : spans[1].start] if len(spans) > 1 else "," + opening[1:]
    lines = [
        literals.get(line) or json.dumps(line, ensure_ascii=ensure_ascii)
        for line in split_lines(source)
    ]
    return opening + separator.join(lines) + closing
