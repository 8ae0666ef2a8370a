"""One file while the rules work on it: what they may ask, and what they decide."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import libcst as cst

from compat._tools.api_names import DECORATOR_FACTORIES, Origin
from compat._tools.codes import Code
from compat._tools.migrate.arguments import append_arguments
from compat._tools.migrate.edits import Edit, insertion
from compat._tools.migrate.evidence import Evidence
from compat._tools.migrate.imports import Imports
from compat._tools.report import Location
from compat._tools.sites import Form, SourceSite, find_sites
from compat._tools.source import Position, Source, SourceError

_IGNORE = re.compile(r"#\s*compat:\s*ignore\b")
# Where a `functools.partial` can stand in for the function itself.
_HANDING_ON = cst.Arg | cst.Assign | cst.Element | cst.IfExp | cst.Param | cst.Return


@dataclass(frozen=True, order=True)
class Note:
    """Something that is left for the user to do."""

    position: Position
    code: str
    text: str


class Rewrite:
    def __init__(
        self,
        source: Source,
        *,
        codes: frozenset[Code],
        evidence: Evidence | None,
        held_optimizers: Mapping[Location, str],
        hidden_code: str,
        exported_names: set[str],
        reserved_names: set[str],
    ) -> None:
        self.source = source
        self.evidence = evidence
        self.held_optimizers = held_optimizers
        """The audited optimizers that must stay as they are, each with the reason."""
        self.hidden_code = hidden_code
        self.imports = Imports(
            source, {*re.findall(r"\w+", hidden_code), *exported_names}, reserved_names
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

    def is_ignored(self, *nodes: cst.CSTNode) -> bool:
        """Whether one of `nodes` starts or ends on a line with `# compat: ignore`."""
        return any(p.line in self._ignored_lines for n in nodes for p in self.source.span(n))

    def note(self, node: cst.CSTNode, code: Code, problem: str = "", fix: str = "") -> None:
        line, column = self.source.name_position(node)
        self.note_at(Position(line, column - 1), code, problem, fix)

    def note_at(self, position: Position, code: Code, problem: str = "", fix: str = "") -> None:
        if code in self._codes and position.line not in self._ignored_lines:
            text = f"{problem or code.meaning}. Fix: {fix or code.fix}"
            self.notes.add(Note(position, code.id, text))

    def replace(self, node: cst.CSTNode, text: str) -> None:
        self.edits.append(Edit(self.source.span(node), text))

    def move_to_compat(self, site: SourceSite) -> None:
        self.imports.drop(site.node)
        self.replace(site.node, f"{self.imports.spell('compat', site.node)}.{site.name}")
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
        ran_on_old_flax = self.evidence and self.evidence.report.environment.flax_copies_state
        if any(argument.star == "**" for argument in site.arguments) and not (
            ran_on_old_flax and site.origin is Origin.NNX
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
