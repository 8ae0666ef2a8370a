"""For the rules that report what the audit saw, in the audit's words."""

from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import Hazard
from compat._tools.flax_options import PLAIN_CONTAINER
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax.positions import Position


def hazards(rewrite: Rewrite, code: Code) -> list[Hazard]:
    return rewrite.evidence.hazards(code) if rewrite.evidence else []


def note_hazards(rewrite: Rewrite, code: Code) -> None:
    for hazard in hazards(rewrite, code):
        note_hazard(rewrite, hazard, code)


def note_hazard(
    rewrite: Rewrite, hazard: Hazard, code: Code, severity: Severity | None = None
) -> None:
    problem = hazard.message + (f" ({', '.join(hazard.paths[:3])})" if hazard.paths else "")
    rewrite.note(Position(hazard.line, 0), code, problem, hazard.fix, severity=severity)


def note_changed_results(rewrite: Rewrite, code: Code) -> None:
    """The moved calls for which `compat` and Flax's own function may give different results."""
    evidence = rewrite.evidence
    if evidence is None:
        return
    told = set()
    for site in filter(rewrite.is_moved, rewrite.sites):
        for run in evidence.transform_runs(site) or evidence.graph_calls(site):
            for finding in (f for f in run.findings if f.code == code.id):
                if PLAIN_CONTAINER in finding.message and site in rewrite.has_jax_containers:
                    continue
                problem = f"{finding.message or code.meaning} ({', '.join(finding.paths[:3])})"
                if code is not Code.DICT_ORDER or problem not in told:  # one dict, many calls
                    rewrite.note(site.node, code, problem, finding.fix)
                told.add(problem)
