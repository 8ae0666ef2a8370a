"""One file while the rules work on it: what they may ask, and what they decide."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import libcst as cst

from compat._tools.api_names import DECORATOR_FACTORIES, Origin
from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import Location
from compat._tools.migrate.editing.arguments import append_arguments
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.editing.imports import Imports
from compat._tools.migrate.evidence import Evidence
from compat._tools.migrate.neighbours import Neighbours
from compat._tools.migrate.written_for import WrittenFor
from compat._tools.syntax.sites import Form, SourceSite, find_sites
from compat._tools.syntax.source import Position, Source, SourceError, Span

_IGNORE = re.compile(r"#\s*compat:\s*ignore\b")
# Where a `functools.partial` can stand in for the function itself.
_HANDING_ON = cst.Arg | cst.Assign | cst.Element | cst.IfExp | cst.Param | cst.Return


@dataclass(frozen=True, order=True)
class Note:
    """Something that is left for the user to do."""

    position: Position
    code: str
    problem: str
    fix: str
    severity: Severity


class Rewrite:
    def __init__(
        self,
        source: Source,
        *,
        codes: frozenset[Code],
        evidence: Evidence | None,
        written_for: WrittenFor,
        held_optimizers: Mapping[Location, str],
        hidden_code: str,
        path: Path,
        neighbours: Neighbours,
    ) -> None:
        self.source = source
        self.evidence = evidence
        self.written_for = written_for
        self.held_optimizers = held_optimizers
        """The audited optimizers that must stay as they are, each with the reason."""
        self.hidden_code = hidden_code
        self.path, self.neighbours = path, neighbours
        self.imports = Imports(
            source,
            {*re.findall(r"\w+", hidden_code), *neighbours.imported_from(path)},
            neighbours.reserved_names(path),
            neighbours.others_need_nnx(path) or "flax.nnx" in hidden_code,
        )
        self.edits: list[Edit] = []
        self.notes: set[Note] = set()
        self.all_sites = find_sites(source)
        self._codes = codes
        self._ignored_lines = {
            source.span(comment).start.line
            for comment in source.nodes(cst.Comment)
            if _IGNORE.search(comment.value)
        }
        self.sites = [s for s in self.all_sites if not self.is_ignored(s.node, s.call or s.node)]
        self._keywords: dict[SourceSite, dict[str, str]] = {}
        self._moved: set[SourceSite] = set()
        self.has_jax_containers: set[SourceSite] = set()

    def is_ignored(self, *nodes: cst.CSTNode) -> bool:
        """Whether one of `nodes` starts or ends on a line with `# compat: ignore`."""
        lines = (position.line for node in nodes for position in self.source.span(node))
        return bool(self._ignored_lines) and not self._ignored_lines.isdisjoint(lines)

    def note(
        self,
        node: cst.CSTNode,
        code: Code,
        problem: str = "",
        fix: str = "",
        *,
        severity: Severity | None = None,
    ) -> None:
        line, column = self.source.name_position(node)
        self.note_at(Position(line, column - 1), code, problem, fix, severity=severity)

    def note_at(
        self,
        position: Position,
        code: Code,
        problem: str = "",
        fix: str = "",
        *,
        severity: Severity | None = None,
    ) -> None:
        """What is not given is the code's."""
        if code in self._codes and position.line not in self._ignored_lines:
            problem, fix = problem or code.meaning, fix or code.fix
            self.notes.add(Note(position, code.id, problem, fix, severity or code.severity))

    def replace(self, node: cst.CSTNode, text: str) -> None:
        self.edits.append(Edit(self.source.span(node), text))

    def enclose(self, node: cst.BaseExpression, opening: str, closing: str) -> None:
        start, end = self.source.outer_span(node)
        self.edits += [insertion(start, opening), insertion(end, closing)]

    def replace_suffix(self, whole: cst.CSTNode, first: cst.BaseExpression, function: str) -> None:
        """`first.name` or `first.name()` becomes `function(first)`."""
        start, end = self.source.outer_span(first)
        rest = Span(end, self.source.span(whole).end)
        self.edits += [insertion(start, f"{function}("), Edit(rest, ")")]

    def move(self, reference: cst.CSTNode, name: str) -> None:
        """Put `compat.NAME` in the place of a name from Flax."""
        self.imports.drop(reference)
        self.replace(reference, f"{self.imports.spell('compat', reference)}.{name}")

    def move_to_compat(self, site: SourceSite) -> None:
        self.move(site.node, site.name)
        self._moved.add(site)

    def is_moved(self, site: SourceSite) -> bool:
        return site in self._moved

    def is_compat(self, site: SourceSite) -> bool:
        """Whether the site will call `compat`, and so takes its keywords."""
        return site.origin is Origin.COMPAT or self.is_moved(site)

    def has_keyword(self, site: SourceSite, name: str) -> bool:
        return site.keyword(name) is not None or name in self._keywords.get(site, ())

    def keyword_obstacle(self, site: SourceSite) -> str | None:
        """Why no keyword can be added to the site, if none can."""
        is_handed_on = isinstance(self.source.parent(site.node), _HANDING_ON)
        if site.form is Form.REFERENCE and not is_handed_on:
            return f"{site.name} is not called here"
        if site.form is Form.DECORATOR and site.name not in DECORATOR_FACTORIES:
            return f"@{site.name} takes no options"
        # Flax 0.10 would have refused any of the keywords that rules add.
        if any(argument.star == "**" for argument in site.arguments) and not (
            self.written_for.copies_state and site.origin is Origin.NNX
        ):
            return "its ** argument may hold the keyword already"
        return None

    def add_keyword(self, site: SourceSite, name: str, value: str) -> None:
        """A keyword that the site already has stays as it is."""
        if not self.has_keyword(site, name):
            self._keywords.setdefault(site, {})[name] = value

    def finish(self, *, may_prune: bool) -> list[Edit]:
        """All the edits, with those for keywords and imports."""
        edits = list(self.edits)
        for site, keywords in self._keywords.items():
            arguments = [f"{name}={value}" for name, value in keywords.items()]
            if site.call:
                edits += append_arguments(self.source, site.call, arguments)
            elif site.form is Form.DECORATOR:
                edits.append(insertion(site.span.end, f"({', '.join(arguments)})"))
            else:
                functools = self.imports.spell("functools", site.node)
                edits.append(insertion(site.span.start, f"{functools}.partial("))
                edits.insert(0, insertion(site.span.end, f", {', '.join(arguments)})"))
        edits += self.imports.edits(may_prune=may_prune, ignored_lines=self._ignored_lines)
        edits = [edit for edit in edits if edit.text or edit.span.start != edit.span.end]
        for line in sorted({edit.span.start.line for edit in edits}):
            if not self.source.is_exact(line):
                raise SourceError(f"has whitespace by line {line} that LibCST does not keep")
        return edits
