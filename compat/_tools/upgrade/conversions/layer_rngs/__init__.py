"""Layers that share an `Rngs` get it at call time from one module that keeps it.

They draw from the same streams in the same order, so the masks stay. The modules between that one
and the layers take `rngs` as a keyword, and pass it on.
"""

import ast
import functools
import re
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.upgrade.code.project import Mark, Project
from compat._tools.upgrade.conversions.layer_rngs import members
from compat._tools.upgrade.conversions.layer_rngs.family import Family, families, layers_of
from compat._tools.upgrade.conversions.layer_rngs.passing import Passing
from compat._tools.upgrade.conversions.proposal import Proposal, sites_with


def propose(project: Project) -> Iterator[Proposal]:
    for classes in families(project):
        found = layers_of(project, classes)
        stored = list(filter(None, (members.as_member(project, it.call) for it in found)))
        cures = tuple(_sites_that_share(project, {member.attribute for member in stored}))
        code = Code.SHARED_RNGS if cures else Code.LAYER_RNGS
        outcome = f"the layers of `{classes[0].name}` get their Rngs at call time"
        marks = [project.mark(cls) for cls in classes]
        # One class may keep the Rngs itself. That cures nothing if several of it share one.
        has_one_owner = len({member.owner for member in stored}) == 1 and len(classes) > 1
        proposal = None
        for climbs in (True, False) if has_one_owner else (True,):
            apply = functools.partial(_convert, marks, climbs)
            proposal = Proposal(
                project.mark(found[0].shim.args[0]), code, outcome, apply, cures, proposal
            )
        assert proposal is not None
        yield proposal


def _sites_that_share(project: Project, attributes: set[str]) -> Iterator[Mark]:
    for mark, _, paths in sites_with(project, Code.SHARED_RNGS):
        if any(attributes.intersection(re.split(r"[.\[]", path)) for path in paths):
            yield mark


def _convert(marks: list[Mark], climbs: bool, project: Project) -> Project:
    classes = [
        cls
        for mark in marks
        for cls in project.source(mark.file).nodes(ast.ClassDef)
        if project.mark(cls).position == project.now(mark)
    ]
    return Passing(project, Family(project, classes, climbs)).done()
