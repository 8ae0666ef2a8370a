"""One file while the rules work on it: what they may ask, and what they decide."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from compat._tools.api_names import DECORATOR_FACTORIES, Origin
from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import Location
from compat._tools.migrate.editing.arguments import append_arguments
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.editing.fitting import fitted
from compat._tools.migrate.editing.imports import Imports
from compat._tools.migrate.editing.labels import keep_labels
from compat._tools.migrate.evidence import Evidence
from compat._tools.migrate.neighbours import Neighbours
from compat._tools.migrate.written_for import WrittenFor
from compat._tools.syntax import inference
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.sites import Form, SourceSite, find_sites
from compat._tools.syntax.source import Source, remembered
from compat._tools.syntax.tree import Located

_IGNORE = re.compile(r"#\s*compat:\s*ignore\b")


@remembered
def ignored_lines(source: Source) -> set[int]:
    """Those with `# compat: ignore`."""
    marked = (number for number, line in enumerate(source.lines, 1) if _IGNORE.search(line))
    comments = filter(None, map(source.comment, marked))
    return {comment.start[0] for comment in comments if _IGNORE.search(comment.string)}


@dataclass(frozen=True, order=True)
class Note:
    """A finding in one file."""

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
        self.hidden_names = set(re.findall(r"\w+", hidden_code))
        """Those in code that runs too, but that rules cannot see: a notebook's magics."""
        self.path, self.neighbours = path, neighbours
        self.imports = Imports(
            source,
            self.hidden_names | neighbours.imported_from(path),
            neighbours.reserved_names(path),
            neighbours.others_need_nnx(path) or "flax.nnx" in hidden_code,
        )
        self.edits: list[Edit] = []
        self.notes: set[Note] = set()
        """What is left for the user to do."""
        self.mended: set[Note] = set()
        """What a later Flax would have broken, but for the edits. The audit lists these too."""
        self.all_sites = find_sites(source)
        self._codes = codes
        self._ignored_lines = ignored_lines(source)
        self.sites = [s for s in self.all_sites if not self.is_ignored(s.node, s.call or s.node)]
        self._keywords: dict[SourceSite, dict[str, str]] = {}
        self._moved: set[SourceSite] = set()
        self.has_jax_containers: set[SourceSite] = set()

    def is_ignored(self, *nodes: Located) -> bool:
        """Whether one of `nodes` starts or ends on a line with `# compat: ignore`."""
        return any(not self._ignored_lines.isdisjoint((n.lineno, n.end_lineno)) for n in nodes)

    def note(
        self,
        at: Located | Position,
        code: Code,
        problem: str = "",
        fix: str = "",
        *,
        severity: Severity | None = None,
        is_mended: bool = False,
    ) -> None:
        """What is not given is the code's."""
        position = at if isinstance(at, Position) else self.source.name_position(at)
        if code in self._codes and position.line not in self._ignored_lines:
            problem, fix = problem or code.meaning, fix or code.fix
            note = Note(position, code.id, problem, fix, severity or code.severity)
            (self.mended if is_mended else self.notes).add(note)

    def replace(self, node: Located, text: str) -> None:
        self.edits.append(Edit(self.source.span(node), text))

    def enclose(self, node: ast.expr, function: str, keyword: str = "") -> None:
        """`node` becomes `function(node)` or `function(keyword=node)`."""
        start, end = self.source.outer_span(node)
        opening, closing = f"{function}({keyword and keyword + '='}", ")"
        if self.source.needs_parentheses(node):
            opening, closing = opening + "(", "))"
        self.edits += [insertion(start, opening), insertion(end, closing)]

    def replace_suffix(self, whole: ast.expr, first: ast.expr, function: str) -> None:
        """`first.name` or `first.name()` becomes `function(first)`."""
        start, end = self.source.outer_span(first)
        outer = self.source.span(whole)
        self.edits += [
            Edit(Span(outer.start, start), f"{function}("),
            Edit(Span(end, outer.end), ")"),
        ]

    def compat_name(self, name: str, beside: Located) -> str:
        """`compat.NAME`, as it is spelled there. The import is added if it is missing."""
        return f"{self.imports.spell('compat', beside)}.{name}"

    def move(self, reference: ast.expr, name: str) -> None:
        """Put `compat.NAME` in the place of a name from Flax."""
        self.imports.drop(reference)
        self.replace(reference, self.compat_name(name, reference))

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
        if site.form is Form.REFERENCE and not inference.is_handed_on(self.source, site.node):
            return f"{site.name} is not called here"
        if site.form is Form.DECORATOR and site.name not in DECORATOR_FACTORIES:
            return f"@{site.name} takes no options"
        # Flax 0.10 would have refused any of the keywords that rules add.
        if site.arguments.hides_keywords and not (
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
        closings, edits = [], list(self.edits)
        for site, keywords in self._keywords.items():
            arguments = [f"{name}={value}" for name, value in keywords.items()]
            if site.call:
                edits += append_arguments(self.source, site.call, arguments)
            elif site.form is Form.DECORATOR:
                edits.append(insertion(site.span.end, f"({', '.join(arguments)})"))
            else:
                functools = self.imports.spell("functools", site.node)
                edits.append(insertion(site.span.start, f"{functools}.partial("))
                closings.append(insertion(site.span.end, f", {', '.join(arguments)})"))
        edits = list(fitted(self.source, edits))
        edits += self.imports.edits(may_prune=may_prune, ignored_lines=self._ignored_lines)
        edits = [e for e in (*closings, *edits) if e.text or e.span.start != e.span.end]
        return [*edits, *keep_labels(self.source, edits)]
