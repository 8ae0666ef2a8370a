"""One version of the program's files. An edit gives another, which knows where things went."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from compat._tools.findings.report import Location, Report
from compat._tools.migrate.editing.edits import Edit, position_after
from compat._tools.migrate.files.document import PythonFile
from compat._tools.syntax.positions import Position
from compat._tools.syntax.sites import SourceSite, find_sites
from compat._tools.syntax.source import Source, remembered
from compat._tools.syntax.tree import Located

sites_of = remembered(find_sites)


class Declined(Exception):
    """Why a conversion is not made."""


class Mark(NamedTuple):
    """A place in one version, which every later one can find."""

    file: str
    position: Position
    version: int = 0


class Audited(NamedTuple):
    """What one run showed."""

    report: Report
    unreached: list[Mark]
    """Of statements, as `repeated` is."""
    repeated: list[Mark]
    variable_shardings: list[Mark]
    """Where the `.sharding` of a Variable was read."""


class Project:
    def __init__(
        self, contents: Mapping[str, bytes], outsiders: Mapping[str, str], audited: Audited
    ) -> None:
        self.audited = audited
        """Of the first version."""
        self.contents = dict(contents)
        """Of the files that the program loaded, by their names in the audit."""
        self.outsiders = outsiders
        """The code of other files that import those. None of it has run, and none is changed."""
        self._history: list[Mapping[str, Sequence[Edit]]] = []
        self._sources: dict[str, Source] = {}
        self._positions: dict[Mark, Position] = {}

    def edited(self, edits: Mapping[str, Sequence[Edit]]) -> "Project":
        changed = {name: PythonFile(self.contents[name]).edited(edits[name]) for name in edits}
        later = Project(self.contents | changed, self.outsiders, self.audited)
        later._history = [*self._history, edits]
        later._sources = {name: it for name, it in self._sources.items() if name not in changed}
        return later

    def source(self, file: str) -> Source:
        if file not in self._sources:
            code = self.outsiders.get(file) or PythonFile(self.contents[file]).code
            self._sources[file] = Source(code)
        return self._sources[file]

    def own_sources(self, word: str) -> Iterator[Source]:
        """Those that have the word. The others need not be parsed."""
        files = (name for name, text in self.contents.items() if word.encode() in text)
        return map(self.source, self.contents if not word.isascii() else files)

    def sources(self, word: str) -> Iterator[Source]:
        """With the outsiders."""
        yield from self.own_sources(word)
        yield from (self.source(name) for name, code in self.outsiders.items() if word in code)

    def require_own(self, node: ast.AST) -> None:
        if (file := self.file_of(node)) in self.outsiders:
            raise Declined(f"{file}, which the run did not load, would have to change too")

    def file_of(self, node: ast.AST) -> str:
        return next(name for name, source in self._sources.items() if node in source)

    def source_of(self, node: ast.AST) -> Source:
        return self._sources[self.file_of(node)]

    def parent(self, node: ast.AST) -> ast.AST:
        return self.source_of(node).parent(node)

    def user_of(self, node: ast.AST) -> ast.AST:
        """Its parent. For a keyword's value, that is the call."""
        parent = self.parent(node)
        return self.parent(parent) if isinstance(parent, ast.keyword) else parent

    def mentions(self, name: str) -> list[ast.expr]:
        """Each `name` and `x.name`."""
        return [
            node for it in self.sources(name) for node in (*it.names(name), *it.attributes(name))
        ]

    def attributes(self, name: str) -> list[ast.Attribute]:
        return [node for source in self.sources(name) for node in source.attributes(name)]

    def sites(self, *names: str) -> list[SourceSite]:
        """Each use of these functions of `compat` or Flax."""
        found = (site for name in names for it in self.own_sources(name) for site in sites_of(it))
        return [site for site in dict.fromkeys(found) if site.name in names]

    def references(self, name: str) -> list[ast.expr]:
        """Each use of `compat.NAME` or `nnx.NAME`."""
        return [
            node
            for source in self.own_sources(name)
            for node in source.api_references
            if source.api_member(node) == name
        ]

    def mark(self, node: Located) -> Mark:
        position = self.source_of(node).name_position(node)
        return Mark(self.file_of(node), position, len(self._history))

    def mark_of(self, record: Location, *, is_current: bool = False) -> Mark:
        """For a record from the audit of the first version, or else of this one."""
        position = Position(record.line, (record.column or 1) - 1)
        return Mark(record.file, position, len(self._history) if is_current else 0)

    def now(self, mark: Mark) -> Position:
        if mark not in self._positions:
            position = mark.position
            for edits in self._history[mark.version :]:
                position = position_after(edits.get(mark.file, ()), position)
            self._positions[mark] = position
        return self._positions[mark]

    def has_run(self, node: ast.AST) -> bool:
        """All of the statement that it is, or is in."""
        statement = self.source_of(node).statement(node)
        is_own = self.file_of(node) in self.contents
        return is_own and not self.has_within(statement, self.audited.unreached)

    def has_within(self, node: Located, marks: Sequence[Mark]) -> bool:
        file, (start, end) = self.file_of(node), self.source_of(node).span(node)
        return any(mark.file == file and start <= self.now(mark) < end for mark in marks)

    def site_at(self, mark: Mark) -> SourceSite | None:
        if mark.file not in self.contents:
            return None
        source, position = self.source(mark.file), self.now(mark)
        spans = ((site, source.span(site.node)) for site in sites_of(source))
        return next((site for site, (start, end) in spans if start <= position < end), None)

    def place(self, mark: Mark) -> str:
        return f"{mark.file}:{self.now(mark).line}"

    def quote(self, node: ast.AST) -> str:
        """For a message. Lines would have moved by the time that it is read."""
        text = re.sub(r", graph(_updates)?=\w+", "", ast.unparse(node))  # which migrate has added
        return f"`{text}` in {self.file_of(node)}"
