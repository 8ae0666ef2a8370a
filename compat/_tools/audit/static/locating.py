"""Tie the spots of running frames to the names in the source."""

import ast
import os
import re
from pathlib import Path

from compat._tools.api_names import FUNCTIONS, OPTIMIZER, OWN_TRANSFORMS
from compat._tools.findings.report import Location, content_hash
from compat._tools.running.frames import Spot
from compat._tools.syntax import inference
from compat._tools.syntax.inference import last_name
from compat._tools.syntax.positions import Position
from compat._tools.syntax.sites import Form, SourceSite, find_sites
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import SourceError, decode

_MENTIONS = [
    re.compile(rf"\b(?:{'|'.join(words)})\b".encode())
    for words in (("flax", "compat"), (*FUNCTIONS, *OWN_TRANSFORMS, OPTIMIZER))
]
"""A file without both has no site, and is spared the parsing."""


def report_name(path: str, root: Path) -> str:
    is_near = Path(path).drive == root.drive
    return Path(os.path.relpath(path, root) if is_near else path).as_posix()


class File:
    """One of the user's files, as it is when the program ends."""

    def __init__(self, path: str, root: Path, started: float, has_records: bool) -> None:
        self.name = report_name(path, root)
        self.sha256, self.problem = "", ""
        self.source: Source | None = None
        try:
            content = Path(path).read_bytes()
            if os.path.getmtime(path) > started and os.path.getctime(path) > started:
                raise SourceError("changed while the program ran")
            self.sha256 = content_hash(content)
            if has_records or all(words.search(content) for words in _MENTIONS):
                self.source = Source(decode(content)[0])
        except (SourceError, OSError) as error:
            self.problem = getattr(error, "strerror", None) or str(error)
        self.sites = find_sites(self.source) if self.source else []

    def location(self, site: SourceSite) -> Location:
        return self._at(site.position)

    def _at(self, position: Position) -> Location:
        return Location(file=self.name, line=position.line, column=position.offset + 1)

    def line(self, spot: Spot) -> Location:
        return Location(file=self.name, line=spot.line)

    def sites_at(self, spot: Spot, name: str) -> list[SourceSite]:
        """The site that the frame was calling. Python 3.10 gives every such site of the line."""
        sites = [s for s in self.sites if s.name == name and (s.call or s.decorated)]
        found = []
        for site in sites:
            node: ast.expr = site.call or site.node
            if site.form is Form.PARTIAL and not site.decorated:
                assert self.source is not None
                if not (call := inference.call_of(self.source, node)):
                    continue
                node = call
            # Python 3.10 applies a decorator on the line of the `def`.
            is_applied = site.form is not Form.CALL and site.decorated
            if self._is_at(spot, node, site.position.line) or (
                is_applied and spot.end is None and self._is_header(spot, site)
            ):
                found.append(site)
        return found

    def aliases(self, name: str) -> list[tuple[str | None, SourceSite]]:
        """The sites that hand the function on, each with the name that it is given, if any."""
        source = self.source
        sites = (s for s in self.sites if s.name == name and s.form is not Form.CALL)
        return [
            (last_name(inference.assigned_target(source, site.call or site.node)), site)
            for site in sites
            if source and not site.decorated
        ]

    def words(self, spot: Spot) -> set[str]:
        """The names on the spot's line, and in the decorators of a function defined there."""
        if self.source is None:
            return set()
        lines = self.source.lines[spot.line - 1 : spot.line]
        for function in self.source.unordered(ast.FunctionDef):
            if function.lineno == spot.line:
                lines += map(self.source.text, function.decorator_list)
        return set(re.findall(r"\w+", " ".join(lines)))

    def attributes_at(self, spot: Spot, name: str, *, called: bool = False) -> list[Location]:
        """Of `x.name`, or of the function in `x.name(...)` or `name(...)`."""
        if self.source is None:
            return [self.line(spot)]
        source, found = self.source, []
        for whole in inference.calls_named(source, name) if called else source.attributes(name):
            named = whole.func if isinstance(whole, ast.Call) else whole
            if self._is_at(spot, whole, (position := source.name_position(named)).line):
                found.append(self._at(position))
        # Of several on a line, Python 3.10 does not say which one ran.
        return found if len(found) == 1 else [self.line(spot)]

    def _is_at(self, spot: Spot, node: ast.expr, name_line: int) -> bool:
        if spot.end is None:
            return node.lineno <= spot.line <= name_line
        return spot.end == (node.end_lineno, node.end_col_offset)

    def _is_header(self, spot: Spot, site: SourceSite) -> bool:
        assert site.decorated is not None
        return site.decorated.decorator_list[0].lineno <= spot.line <= site.decorated.lineno
