"""Set each pin to what an audit of the converted program says that the call needs."""

from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.api_names import ALL_TRANSFORMS, GRAD_TRANSFORMS, JACOBIANS, Origin
from compat._tools.findings.codes import ADVISORY, Code
from compat._tools.findings.report import MODES, GraphCall, ModeName, Report, Site, widest
from compat._tools.migrate.rewrite import ignored_lines
from compat._tools.syntax.inference import is_constant
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Mark, Project, sites_of

OBSTACLES = {
    code.id: code for code in Code if code.id < "NC2" and code not in {*ADVISORY, Code.GRAD_WRT}
}
"""The findings that keep a call out of tree mode."""
_KEYWORDS = ("graph", "graph_updates")
_DERIVATIVES = GRAD_TRANSFORMS | JACOBIANS | {"vjp"}


class Need(NamedTuple):
    """What one call of `compat` needed when it ran."""

    mark: Mark
    runs: list[Site | GraphCall]

    @property
    def mode(self) -> ModeName:
        return widest(map(_needs, self.runs))

    @property
    def obstacles(self) -> set[Code]:
        found = (finding.code for run in self.runs for finding in run.findings)
        return {OBSTACLES[code] for code in found if code in OBSTACLES}


def _needs(run: Site | GraphCall) -> ModeName:
    if isinstance(run, GraphCall):
        return "shared" if run.needs_graph or run.optimizers else "tree"
    return widest([run.needs, "shared" if run.optimizers else "tree"])


def needs(project: Project, report: Report, *, is_current: bool) -> list[Need]:
    """The audit is of this version of the project, or else of the first."""
    found: dict[Mark, Need] = {}
    runs: list[Site | GraphCall] = [*report.sites, *report.graph_calls]
    for run in runs:
        mark = project.mark_of(run, is_current=is_current)
        if (site := project.site_at(mark)) and site.origin is Origin.COMPAT:
            found.setdefault(mark, Need(mark, [])).runs.append(run)
    return list(found.values())


def pinned_to(site: SourceSite) -> ModeName:
    """The widest mode that the call runs in when the context says tree."""
    if not is_constant(site.keyword("graph"), True):
        return "tree"
    is_shared = site.name not in ALL_TRANSFORMS or is_constant(site.keyword("graph_updates"), False)
    return "shared" if is_shared else "legacy"


def pinned(project: Project) -> list[SourceSite]:
    sites = (site for source in project.own_sources("graph") for site in sites_of(source))
    return [site for site in sites if site.origin is Origin.COMPAT and pinned_to(site) != "tree"]


def changes(project: Project, audited: list[Need]) -> Iterator[Need]:
    """The calls whose pin is wider than they need, and the graph functions that lack one."""
    for need in audited:
        site = project.site_at(need.mark)
        if site is None or site.call is None or site.arguments.hides_keywords:
            continue
        if not ignored_lines(project.source_of(site.node)).isdisjoint(
            site.span[i].line for i in (0, 1)
        ):
            continue
        is_bare = site.name not in ALL_TRANSFORMS and not site.keyword("graph")
        is_wider = MODES.index(pinned_to(site)) > MODES.index(need.mode)
        if (is_wider and not _lacks_wrt(site, need)) or (is_bare and need.mode != "tree"):
            yield need


def _lacks_wrt(site: SourceSite, need: Need) -> bool:
    """Whether a `DiffState` stands in its place, which only legacy mode takes."""
    facts = (getattr(run, "grad", None) for run in need.runs)
    return not site.keyword("wrt") and any(fact and fact.diff_state for fact in facts)


def repinned(project: Project, wanted: list[Need]) -> Project:
    editor = Editor(project)
    for need in wanted:
        if site := project.site_at(need.mark):
            _repin(editor, site, need)
    return editor.done()


def _repin(editor: Editor, site: SourceSite, need: Need) -> None:
    assert site.call is not None
    if not site.keyword("graph"):
        return editor.append_arguments(site.call, "graph=True")
    facts = [run.grad for run in need.runs if isinstance(run, Site) and run.grad]
    needs_wrt = (
        pinned_to(site) == "legacy" and not site.keyword("wrt") and any(it.modules for it in facts)
    )
    wrt = f"wrt={editor.spell('flax.nnx', 'Param', site.node)}" if needs_wrt else ""
    keywords = [it for it in site.call.keywords if it.arg in _KEYWORDS]
    if need.mode == "shared":
        leave_legacy_mode(editor, site)
        return editor.append_arguments(site.call, wrt) if wrt else None
    if pinned_to(site) == "shared" and _differs_in_legacy_mode(site):
        keywords = [it for it in keywords if it.arg == "graph"]
    if wrt:
        editor.replace(keywords.pop(0), wrt)
    is_emptied = not wrt and len(keywords) == len(site.arguments.values)
    if is_emptied and not editor.source(site.node).comments_within(site.call):
        editor.unwrap(site.call, site.node)
        if site.form is Form.PARTIAL:
            editor.drop(site.call.func)
    else:
        editor.remove_items(site.call, keywords)


def _differs_in_legacy_mode(site: SourceSite) -> bool:
    """Then `graph_updates=False` stays, so that the call means the same in every context."""
    if site.name in ("split_rngs", "fork_rngs"):
        return bool(site.arguments.unnamed)
    return site.name == "custom_vjp" or (site.name in _DERIVATIVES and not site.keyword("wrt"))


def leave_legacy_mode(editor: Editor, site: SourceSite) -> None:
    if given := site.keyword("graph_updates"):
        editor.replace(given, "False")
    elif site.call:
        editor.append_arguments(site.call, "graph_updates=False")
    else:
        editor.surround(site.node, "", "(graph_updates=False)")
