"""A call that needs graph mode, or that never ran, gets keywords that keep it there."""

from collections.abc import Sequence

import libcst as cst

from compat._tools.api_names import GRAD_TRANSFORMS, MODELESS_FUNCTIONS, OPTIMIZER, TRANSFORMS
from compat._tools.codes import ADVISORY, Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.report import GraphCall, Mode, Site, widest
from compat._tools.sites import Form, SourceSite

_CODES = {code.id: code for code in Code}


def apply(rewrite: Rewrite) -> None:
    evidence = rewrite.evidence
    if evidence is None:
        return
    idle = []
    for site in rewrite.sites:
        if not rewrite.is_compat(site) or not _is_open(rewrite, site):
            continue
        runs: Sequence[Site | GraphCall] = (
            evidence.transform_runs(site) if site.name in TRANSFORMS else evidence.graph_calls(site)
        )
        mode = widest(_needs(rewrite, site, run) for run in runs) if runs else "legacy"
        if mode == "tree":
            continue
        if obstacle := rewrite.keyword_obstacle(site):
            rewrite.note(site.node, Code.PIN_MODE, f"cannot be pinned to {mode} mode: {obstacle}")
            continue
        pin(rewrite, site, mode)
        _explain(rewrite, site, runs)
        if not runs:
            idle.append(site)
    fix = "audit a run that reaches it"
    if idle and evidence.file is None:
        problem = "the audited run never loaded this file, so all its calls are pinned"
        rewrite.note(idle[0].node, Code.NOT_EXERCISED, problem, fix)
        return
    for site in idle:
        problem = f"{site.name} never ran during the audit, so it is pinned"
        rewrite.note(site.node, Code.NOT_EXERCISED, problem, fix)


def open_sites(rewrite: Rewrite) -> list[SourceSite]:
    """The calls of `compat` that follow the context, and could be pinned."""
    sites = (s for s in rewrite.sites if rewrite.is_compat(s) and _is_open(rewrite, s))
    return [site for site in sites if not rewrite.keyword_obstacle(site)]


def pin(rewrite: Rewrite, site: SourceSite, mode: Mode) -> None:
    rewrite.add_keyword(site, "graph", "True")
    if site.name in TRANSFORMS:
        rewrite.add_keyword(site, "graph_updates", str(mode == "legacy"))


def _is_open(rewrite: Rewrite, site: SourceSite) -> bool:
    """Whether the call leaves some of its mode to the context."""
    if site.name in MODELESS_FUNCTIONS or (site.name == OPTIMIZER and site.form is Form.REFERENCE):
        return False
    if not rewrite.has_keyword(site, "graph"):
        return True
    graph = site.keyword("graph")
    is_tree = graph and isinstance(graph.value, cst.Name) and graph.value.value == "False"
    return not (
        is_tree or site.name not in TRANSFORMS or rewrite.has_keyword(site, "graph_updates")
    )


def _needs(rewrite: Rewrite, site: SourceSite, run: Site | GraphCall) -> Mode:
    """The audit's verdict counts on the safe fixes, so without them the call stays legacy."""
    if any(optimizer in rewrite.held_optimizers for optimizer in run.optimizers):
        return "legacy"
    if isinstance(run, GraphCall):
        return "legacy" if run.needs_graph else "tree"
    needs_wrt = run.grad is None or run.grad.modules or run.grad.diff_state
    if site.name in GRAD_TRANSFORMS and needs_wrt and not rewrite.has_keyword(site, "wrt"):
        return "legacy"
    return run.needs


def _explain(rewrite: Rewrite, site: SourceSite, runs: Sequence[Site | GraphCall]) -> None:
    for finding in (finding for run in runs for finding in run.findings):
        code = _CODES.get(finding.code)
        # The codes that have a rule of their own are reported by it.
        is_cause = finding.code.startswith("NC1") or code is Code.NOT_EXERCISED
        if code and is_cause and code not in (Code.GRAD_WRT, *ADVISORY):
            paths = f" ({', '.join(finding.paths[:3])})" if finding.paths else ""
            problem = f"{site.name} is pinned: {finding.message or code.meaning}{paths}"
            rewrite.note(site.node, code, problem, finding.fix)
