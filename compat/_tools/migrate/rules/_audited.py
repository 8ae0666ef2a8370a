"""Report what the audit saw on a line, in the audit's words."""

from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import Hazard
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax.source import Position


def apply(rewrite: Rewrite, code: Code) -> None:
    for hazard in audited(rewrite, code):
        note(rewrite, hazard, code)


def audited(rewrite: Rewrite, code: Code) -> list[Hazard]:
    return rewrite.evidence.hazards(code) if rewrite.evidence else []


def note(rewrite: Rewrite, hazard: Hazard, code: Code, severity: Severity | None = None) -> None:
    problem = hazard.message + (f" ({', '.join(hazard.paths[:3])})" if hazard.paths else "")
    rewrite.note_at(Position(hazard.line, 0), code, problem, hazard.fix, severity=severity)
