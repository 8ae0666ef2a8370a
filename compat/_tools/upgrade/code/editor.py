"""Collect the edits of one change, in any of the files. Comments and layout stay."""

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from compat._tools.migrate.editing import arguments
from compat._tools.migrate.editing.arguments import Item
from compat._tools.migrate.editing.edits import Edit, apply_edits, insertion
from compat._tools.migrate.editing.imports import Imports
from compat._tools.migrate.editing.labels import keep_labels
from compat._tools.migrate.rewrite import ignored_lines
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.scopes import Scope
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import Located, SourceError
from compat._tools.upgrade.code.names import module_name
from compat._tools.upgrade.code.project import Declined, Project

_WIDTH = 92


def start_of(source: Source, statement: ast.stmt) -> Position:
    """With its decorators."""
    if decorators := getattr(statement, "decorator_list", None):
        return source.previous_character(source.outer_span(decorators[0]).start)
    return source.span(statement).start


def has_own_lines(source: Source, statement: ast.stmt) -> bool:
    """Not after a colon or beside a semicolon, and no `elif`."""
    start, end = start_of(source, statement), source.span(statement).end
    rest = source.lines[end.line - 1][end.offset :].strip()
    is_elif = source.lines[start.line - 1].startswith("elif ", start.offset)
    return source.indent_before(start) is not None and rest[:1] in ("", "#") and not is_elif


def indent_of(source: Source, statement: ast.stmt) -> str:
    if not has_own_lines(source, statement):
        raise Declined(f"`{ast.unparse(statement).splitlines()[0]}` shares its line")
    return source.indent_before(start_of(source, statement)) or ""


def lines_of(source: Source, statement: ast.stmt) -> range:
    """With the comments right above it."""
    first = start_of(source, statement).line
    while first > 1 and source.comment(first - 1) and _is_comment(source.lines[first - 2]):
        first -= 1
    return range(first, source.span(statement).end.line + 1)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _lines_in_strings(source: Source, node: ast.AST) -> set[int]:
    strings = (n for n in ast.walk(node) if isinstance(n, ast.Constant | ast.JoinedStr))
    spans = map(source.span, strings)
    return {line for start, end in spans for line in range(start.line + 1, end.line + 1)}


def free_name(scope: Scope, *wishes: str) -> str:
    """One that nothing in the scope, or below it, uses or binds."""
    return _first_free(_words(scope), wishes)


def _words(scope: ast.AST) -> set[str]:
    nodes = (node for node in ast.walk(scope) if not isinstance(node, ast.keyword))
    return {getattr(it, field, "") for it in nodes for field in ("id", "name", "asname", "arg")}


def _first_free(taken: set[str], wishes: Sequence[str]) -> str:
    names = itertools.chain(wishes, (f"{wishes[0]}_{n}" for n in itertools.count(2)))
    return next(name for name in names if name not in taken)


def bracketed(head: str, items: Sequence[str]) -> str:
    """A call, with a line for each item if one line would be long. Its pins are soon to go."""
    lasting = [item for item in items if not item.startswith(("graph=", "graph_updates="))]
    if len(f"{head}({', '.join(lasting)})") <= _WIDTH:
        return f"{head}({', '.join(items)})"
    return "".join([f"{head}(\n", *(f"    {item},\n" for item in items), ")"])


class Editor:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._edits: dict[str, list[Edit]] = defaultdict(list)
        self._imports: dict[str, Imports] = {}

    def add(self, beside: ast.AST, edits: Iterable[Edit]) -> None:
        self.project.require_own(beside)
        self._edits[self.project.file_of(beside)] += edits

    def source(self, node: ast.AST) -> Source:
        return self.project.source_of(node)

    def text(self, node: ast.expr) -> str:
        return self.source(node).text(node)

    def replace(self, node: Located, text: str) -> None:
        self.add(node, [Edit(self.source(node).span(node), text)])

    def surround(self, node: ast.expr, opening: str, closing: str) -> None:
        start, end = self.source(node).outer_span(node)
        self.add(node, [insertion(start, opening), insertion(end, closing)])

    def unwrap(self, whole: Located, part: ast.expr, opening: str = "", closing: str = "") -> None:
        """`whole` becomes its `part`, which keeps its place."""
        outer, inner = self.source(whole).span(whole), self.source(whole).outer_span(part)
        before, after = Span(outer.start, inner.start), Span(inner.end, outer.end)
        comments = (
            self.source(whole).comment(n) for s, e in (before, after) for n in range(s.line, e.line)
        )
        if any(comments):
            raise Declined(f"{self.project.quote(whole)} has a comment inside")
        self.add(whole, [Edit(before, opening), Edit(after, closing)])

    def append_arguments(self, call: ast.Call, *added: str) -> None:
        self.add(call, arguments.append_arguments(self.source(call), call, added))

    def prepend_argument(self, call: ast.Call, added: str) -> None:
        if call.args or call.keywords:
            self.add(call, arguments.prepend_argument(self.source(call), call, added))
        else:
            self.append_arguments(call, added)

    def insert_item(self, before: Item | ast.arg, text: str) -> None:
        """In a call, a tuple or a signature."""
        source = self.source(before)
        if isinstance(before, ast.arg):
            start, _ = source.span(before)
        else:
            start, _ = arguments.argument_span(source, before)
        is_alone = (
            source.indent_before(start) is not None
            and start.line != source.statement(before).lineno
        )
        is_alone &= _is_last_on_line(source, before)
        gap = f"\n{source.indent_before(start)}" if is_alone else " "
        self.add(before, [insertion(start, f"{text},{gap}")])

    def remove_items(
        self, holder: ast.Call | ast.Tuple | ast.List, removed: Collection[Item]
    ) -> None:
        items = (
            arguments.arguments_in_order(holder) if isinstance(holder, ast.Call) else holder.elts
        )
        self.add(holder, arguments.remove_items(self.source(holder), items, removed))

    def before(self, statement: ast.stmt, text: str) -> None:
        """Above its comments, which are about it. `text` is indented like it."""
        source = self.source(statement)
        place = Position(lines_of(source, statement).start, 0)
        self.add(
            statement, [insertion(place, _indented(text, indent_of(source, statement)) + "\n")]
        )

    def after(self, statement: ast.stmt, text: str) -> None:
        source = self.source(statement)
        last = source.span(statement).end.line
        place = Position(last, len(source.lines[last - 1]))
        self.add(
            statement, [insertion(place, "\n" + _indented(text, indent_of(source, statement)))]
        )

    def remove(
        self,
        statement: ast.stmt,
        *,
        with_comments: bool = False,
        instead: Sequence[str] = (),
    ) -> None:
        source = self.source(statement)
        indent, (start, end) = indent_of(source, statement), source.span(statement)
        first = lines_of(source, statement).start if with_comments else start.line
        comments = () if with_comments else map(source.comment, range(first, end.line + 1))
        block, last = source.block(statement), end.line
        kept = [comment.string for comment in comments if comment]
        kept += instead or ["pass"] * (block == [statement])
        opens_gap = block[0] is statement or not source.lines[first - 2].strip()
        if not kept and block[-1] is not statement and opens_gap:
            while not source.lines[last].strip():
                last += 1
        whole = Span(Position(first, 0), Position(last + 1, 0))
        self.add(statement, [Edit(whole, "".join(f"{indent}{line}\n" for line in kept))])

    def dedent(self, statements: Sequence[ast.stmt], first_line: int, like: ast.stmt) -> None:
        source = self.source(like)
        old, new = indent_of(source, statements[0]), indent_of(source, like)
        in_strings = {line for it in statements for line in _lines_in_strings(source, it)}
        for number in range(first_line, source.span(statements[-1]).end.line + 1):
            if number not in in_strings and source.lines[number - 1].startswith(old):
                self.add(like, [Edit(Span(Position(number, 0), Position(number, len(old))), new)])

    def copy(self, statement: ast.stmt, replaced: Mapping[ast.expr, str]) -> str:
        """Its text and its comments, without their indentation, for `before` or `after`."""
        source = self.source(statement)
        if _lines_in_strings(source, statement):
            raise Declined("a statement that would move has a string of several lines")
        lines, indent = lines_of(source, statement), indent_of(source, statement)
        edits = [Edit(source.span(node), text) for node, text in replaced.items()]
        text = apply_edits(
            "\n".join(source.lines[lines.start - 1 : lines.stop - 1]), edits, lines.start
        )
        return re.sub(f"(?m)^{indent}", "", text)

    def one_line(self, node: ast.expr, replaced: Mapping[Any, str] | None = None) -> str:
        """Its text, to be used elsewhere. It has no comments."""
        source, (start, end) = self.source(node), self.source(node).span(node)
        if _lines_in_strings(source, node) or source.comments_within(node):
            raise Declined(f"{self.project.quote(node)} cannot be put on one line")
        pieces, done = [], start
        for part in sorted(
            (it for it in replaced or () if source.is_within(it, node)), key=source.span
        ):
            pieces += [source.between(done, source.span(part).start), (replaced or {})[part]]
            done = source.span(part).end
        text = "".join([*pieces, source.between(done, end)])
        text = re.sub(r"(?<=[(\[{])\n\s*|,?\n\s*(?=[\]}])|\n\s*(?=\))", "", text)
        return re.sub(r"\s*\n\s*", " ", text)

    def new_name(self, beside: ast.AST, *wishes: str, moved: ast.AST | None = None) -> str:
        """For a variable in the scope of `beside`, to which the code `moved` may come."""
        source = self.source(beside)
        if (scope := source.scopes.scope(beside)) is not source.module:
            return _first_free(_words(scope) | (_words(moved) if moved else set()), wishes)
        # What a function has for itself is in no global's way.
        local = {
            name
            for name in wishes
            if not source.scopes.look_up(name, scope)
            and all(map(source.symbol, source.names(name)))
        }
        return _first_free(_words(scope) - local, wishes)

    def spell(self, module: str, name: str, beside: Located) -> str:
        """`compat.NAME` or `nnx.NAME`. The import is added if it is missing."""
        return f"{self._imports_at(beside).spell(module, beside)}.{name}"

    def drop(self, reference: ast.expr) -> None:
        """An import goes when this was its last use."""
        self._imports_at(reference).drop(reference)

    def _imports_at(self, node: ast.AST) -> Imports:
        self.project.require_own(node)
        file = self.project.file_of(node)
        if file not in self._imports:
            others_need_nnx = any(b"flax.nnx." in text for text in self.project.contents.values())
            source, taken = self.project.source(file), self._taken_by_others(file)
            self._imports[file] = Imports(source, taken, set(), others_need_nnx)
        return self._imports[file]

    def _taken_by_others(self, file: str) -> set[str]:
        """The words of every import of this file's module."""
        stem = re.escape(module_name(file))
        others = (text.decode(errors="replace") for text in self.project.contents.values())
        pattern = rf"\b{stem}(?:\.(\w+)|\s+import\s+(\([^)]*|.*))"
        texts = (*others, *self.project.outsiders.values())
        found = (" ".join(parts) for text in texts for parts in re.findall(pattern, text))
        return {word for text in found for word in re.findall(r"\w+", text)}

    def done(self) -> Project:
        edits = {}
        try:
            for file in sorted(self._edits.keys() | self._imports.keys()):
                source = self.project.source(file)
                ignored, own = ignored_lines(source), self._edits[file]
                if any(edit.span.start.line in ignored for edit in own):
                    raise Declined(f"a line of {file} that would change has `# compat: ignore`")
                if imports := self._imports.get(file):
                    may_prune = not file.endswith("__init__.py")
                    own = [*imports.edits(may_prune=may_prune, ignored_lines=ignored), *own]
                edits[file] = [*own, *keep_labels(source, own)]
            later = self.project.edited(edits)
            for file in edits:
                later.source(file)
        except SourceError as error:
            raise Declined(f"the result {error}") from error
        return later


def _is_last_on_line(source: Source, node: Located) -> bool:
    end = source.span(node).end
    return re.fullmatch(r"\)*,?\s*(#.*)?", source.lines[end.line - 1][end.offset :]) is not None


def _indented(text: str, indent: str) -> str:
    return "\n".join(line and indent + line for line in text.split("\n"))
