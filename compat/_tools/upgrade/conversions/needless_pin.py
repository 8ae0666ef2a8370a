"""A pin that the program came with goes, or gets narrower, where the audit shows no need of it."""

import functools
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.upgrade import pins
from compat._tools.upgrade.code.project import Project
from compat._tools.upgrade.conversions.proposal import Proposal


def propose(project: Project) -> Iterator[Proposal]:
    pinned = pins.pinned(project)
    for need in pins.changes(
        project, pins.needs(project, project.audited.report, is_current=False)
    ):
        if project.site_at(need.mark) in pinned:
            outcome = "it needs no pin" if need.mode == "tree" else "it needs no legacy mode"
            apply = functools.partial(pins.repinned, wanted=[need])
            yield Proposal(need.mark, Code.PIN_MODE, outcome, apply, affects_pins=False)
