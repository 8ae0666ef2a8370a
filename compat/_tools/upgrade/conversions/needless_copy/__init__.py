"""`copy=True` goes where the source shows that nobody could tell a copy from the original.

No run on Flax 0.10 shows that, since it always copies. It holds if the original is never used
again, or if the result is used up before anything is written.
"""

import functools
from collections.abc import Iterator

from compat._tools.api_names import COPYING_FUNCTIONS
from compat._tools.findings.codes import Code
from compat._tools.syntax.inference import is_constant
from compat._tools.syntax.sites import SourceSite
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.conversions.needless_copy.last_use import is_last_use
from compat._tools.upgrade.conversions.needless_copy.used_up import is_used_up
from compat._tools.upgrade.conversions.proposal import Proposal


def propose(project: Project) -> Iterator[Proposal]:
    sites = project.sites(*sorted(COPYING_FUNCTIONS))
    if marks := [project.mark(site.node) for site in sites if _is_needless(project, site)]:
        outcome, apply = (
            "its Variables are shared, not copied, since nothing could tell",
            functools.partial(_convert, marks),
        )
        yield Proposal(
            marks[0], Code.STATE_COPY, outcome, apply, is_optional=True, affects_pins=False
        )


def _convert(marks: list[Mark], project: Project) -> Project:
    editor = Editor(project)
    for site in filter(None, map(project.site_at, marks)):
        if site.call and _is_needless(project, site):
            editor.remove_items(site.call, [it for it in site.call.keywords if it.arg == "copy"])
    return editor.done()


def _is_needless(project: Project, site: SourceSite) -> bool:
    call = site.call
    if not call or call.func is not site.node or not is_constant(site.keyword("copy"), True):
        return False
    given = call.args[1:] if site.name == "merge" else call.args[:1]
    try:
        if given and all(is_last_use(project, argument) for argument in given):
            return True
        return site.name != "merge" and is_used_up(project, call, is_split=site.name == "split")
    except Declined:
        return False
