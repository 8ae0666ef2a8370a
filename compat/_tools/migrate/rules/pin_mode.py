"""A call that needs graph mode, or that never ran, gets keywords that keep it there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compat._tools.api_names import ALL_TRANSFORMS, GRAD_TRANSFORMS, MODELESS_FUNCTIONS, OPTIMIZER
from compat._tools.findings.codes import ADVISORY, Code, Severity
from compat._tools.findings.report import GraphCall, ModeName, Site, widest
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax.inference import is_constant
from compat._tools.syntax.sites import Form, SourceSite

_CODES = {code.id: code for code in Code}


class _MissingFix(NamedTuple):
    """A safe fix that the audit's verdict counts on and that was not made."""

    needs: ModeName
    cause: str
    fix: str


def apply(rewrite: Rewrite) -> None:
    evidence = rewrite.evidence
    if evidence is None:
        return
    for site in rewrite.sites:
        if not rewrite.is_compat(site) or not _is_open(rewrite, site):
            continue
        runs: Sequence[Site | GraphCall] = (
            evidence.transform_runs(site)
            if site.name in ALL_TRANSFORMS
            else evidence.graph_calls(site)
        )
        unfixed = [fix for run in runs for fix in _missing_fixes(rewrite, site, run)]
        mode = widest([*map(_needs, runs), *(fix.needs for fix in unfixed)]) if runs else "legacy"
        if mode == "tree":
            continue
        if obstacle := rewrite.keyword_obstacle(site):
            rewrite.note(site.node, Code.PIN_MODE, f"cannot be pinned to {mode} mode: {obstacle}")
            continue
        pin(rewrite, site, mode)
        _explain(rewrite, site, runs, unfixed)
        if not runs:
            problem = f"{site.name} never ran during the audit, so it is pinned"
            if evidence.file is None:
                problem = f"the audited run never loaded this file, so {site.name} is pinned"
            rewrite.note(site.node, Code.NOT_EXERCISED, problem, "audit a run that reaches it")


def open_sites(rewrite: Rewrite) -> list[SourceSite]:
    """The calls of `compat` that follow the context, and could be pinned."""
    sites = (s for s in rewrite.sites if rewrite.is_compat(s) and _is_open(rewrite, s))
    return [site for site in sites if not rewrite.keyword_obstacle(site)]


def pin(rewrite: Rewrite, site: SourceSite, mode: ModeName) -> None:
    rewrite.add_keyword(site, "graph", "True")
    if site.name in ALL_TRANSFORMS:
        rewrite.add_keyword(site, "graph_updates", str(mode == "legacy"))


def _is_open(rewrite: Rewrite, site: SourceSite) -> bool:
    """Whether the call leaves some of its mode to the context."""
    if site.name in MODELESS_FUNCTIONS or (site.name == OPTIMIZER and site.form is Form.REFERENCE):
        return False
    if not rewrite.has_keyword(site, "graph"):
        return True
    is_tree = is_constant(site.keyword("graph"), False)
    return not (
        is_tree or site.name not in ALL_TRANSFORMS or rewrite.has_keyword(site, "graph_updates")
    )


def _needs(run: Site | GraphCall) -> ModeName:
    if isinstance(run, GraphCall):
        return "legacy" if run.needs_graph else "tree"
    return run.needs


def _missing_fixes(
    rewrite: Rewrite, site: SourceSite, run: Site | GraphCall
) -> Iterator[_MissingFix]:
    for reason in filter(None, map(rewrite.held_optimizers.get, run.optimizers)):
        cause = f"it gets an optimizer that still holds its model, because {reason}"
        fix = f"move to compat.Optimizer ({Code.OLD_OPTIMIZER.id}), then remove the pin"
        yield _MissingFix("shared", cause, fix)
    if isinstance(run, Site) and site.name in GRAD_TRANSFORMS:
        needs_wrt = run.grad is None or run.grad.modules or run.grad.diff_state
        if needs_wrt and not rewrite.has_keyword(site, "wrt"):
            fix = f"add wrt= ({Code.GRAD_WRT.id}), then remove the pin"
            yield _MissingFix("legacy", "it has no wrt=", fix)


def _explain(
    rewrite: Rewrite, site: SourceSite, runs: Sequence[Site | GraphCall], unfixed: list[_MissingFix]
) -> None:
    causes = [(Code.PIN_MODE, missing.cause, missing.fix) for missing in unfixed]
    # For these transforms, `unfixed` says whether the gradient is a cause.
    told = Code.GRAD_WRT if site.name in GRAD_TRANSFORMS else None
    causes += [cause for cause in _causes(runs) if cause[0] is not told]
    for code, cause, fix in causes:
        problem = f"{site.name} is pinned: {cause}"
        rewrite.note(site.node, code, problem, fix, severity=Severity.ADVICE)


def _causes(runs: Sequence[Site | GraphCall]) -> Iterator[tuple[Code, str, str]]:
    """The findings that keep a call out of tree mode: each one's code, words and fix."""
    for finding in (finding for run in runs for finding in run.findings):
        code = _CODES.get(finding.code)
        if code and code not in ADVISORY and (code.id < "NC2" or code is Code.NOT_EXERCISED):
            paths = f" ({', '.join(finding.paths[:3])})" if finding.paths else ""
            yield code, f"{finding.message or code.meaning}{paths}", finding.fix or code.fix
