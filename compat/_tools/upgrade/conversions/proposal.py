"""One change that is tried, and kept or taken back as a whole."""

import ast
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.upgrade.code import calls
from compat._tools.upgrade.code.project import Declined, Mark, Project


@dataclass(frozen=True, eq=False)
class Proposal:
    mark: Mark
    code: Code
    outcome: str
    """For the summary."""
    apply: Callable[[Project], Project]
    """To a version that may have any of the earlier proposals. Raises Declined."""
    cures: tuple[Mark, ...] = ()
    """The sites that an audit must then find rid of `code`."""
    fallback: "Proposal | None" = None
    """Is tried if this one does not cure them."""
    is_optional: bool = False
    """Not worth a line in the summary if it is declined."""
    affects_pins: bool = True


class Affected(NamedTuple):
    """A transformed function with a finding."""

    name: str
    marks: tuple[Mark, ...]
    """Of its transforms that have it."""
    paths: frozenset[str]


def sites_with(project: Project, *codes: Code) -> Iterator[tuple[Mark, str, list[str]]]:
    """Each with its function's name and the paths. `jit` comes last, as it is around the rest."""
    ids = {code.id for code in codes}
    for site in sorted(project.audited.report.sites, key=lambda site: site.transform == "jit"):
        found = [finding for finding in site.findings if finding.code in ids]
        if found and site.file in project.contents:
            yield project.mark_of(site), site.function, [path for it in found for path in it.paths]


def functions_with(project: Project, *codes: Code) -> Iterator[Affected]:
    groups: dict[ast.AST | Mark, list[tuple[Mark, str, list[str]]]] = defaultdict(list)
    for mark, name, paths in sites_with(project, *codes):
        key: ast.AST | Mark = mark
        with contextlib.suppress(Declined):
            key = calls.function_at(project, mark)
        groups[key].append((mark, name, paths))
    for group in groups.values():
        marks, names, paths_of_each = zip(*group, strict=True)
        name = "the lambda" if names[0] == "<lambda>" else f"`{names[0]}`"
        yield Affected(name, marks, frozenset(path for each in paths_of_each for path in each))
