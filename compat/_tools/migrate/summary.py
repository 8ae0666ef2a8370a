"""Word the findings of a run: the worst first, and the advice folded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compat._tools.findings.codes import Severity
from compat._tools.migrate.rewrite import Note
from compat._tools.output import count


class PlacedNote(NamedTuple):
    place: str
    """`file:line`, in the file as the command leaves it."""
    note: Note


def lines(findings: Sequence[PlacedNote], *, fold: bool) -> Iterator[str]:
    """Folded, advice with one code and one fix is given once, and then only its other places."""
    groups: dict[object, list[PlacedNote]] = {}
    for finding in sorted(findings, key=lambda finding: finding.note.severity):
        note = finding.note
        folds = fold and note.severity is Severity.ADVICE
        groups.setdefault((note.code, note.fix) if folds else finding, []).append(finding)
    for (place, note), *others in groups.values():
        yield f"{place}: {note.code} [{note.severity.label}] {note.problem}. Fix: {note.fix}"
        if others:
            yield f"  and {len(others)} more like it: {', '.join(other.place for other in others)}"


def tally(findings: Sequence[PlacedNote]) -> str:
    counts = Counter(finding.note.severity for finding in findings)
    classes = ", ".join(f"{severity.label}: {counts[severity]}" for severity in Severity)
    return f"{count(len(findings), 'finding')} left to you ({classes})"
