"""The breaking changes that no run shows, such as an option that a later Flax refuses.

The rules of `migrate` find them, so the audit lists whatever that command would mend or report.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from compat._tools.audit.reporting.upgrade_items import upgrade_items
from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import Report, SourceChange
from compat._tools.migrate.migrator import Migrator
from compat._tools.migrate.rewrite import Note
from compat._tools.migrate.written_for import find_written_for
from compat._tools.syntax.tree import SourceError


def with_source_changes(report: Report) -> Report:
    seen = {(at.file, at.line, finding.code) for at, _, finding in upgrade_items(report)}
    found = {
        (name, note.position.line, note.code, note.problem): note.fix
        for name, note in _notes(report)
        if _comes_with_a_later_flax(note) and (name, note.position.line, note.code) not in seen
    }
    changes = [
        SourceChange(file=name, line=line, code=code, message=problem, fix=fix)
        for (name, line, code, problem), fix in found.items()
    ]
    return dataclasses.replace(report, source_changes=changes)


def _notes(report: Report) -> Iterator[tuple[str, Note]]:
    migrator = Migrator(report, frozenset(Code), find_written_for(None, report))
    relevant = {}
    for name, record in report.files.items():
        with contextlib.suppress(SourceError, OSError):  # The audit has warned of such a file.
            path = Path(report.root, name)
            if record.loaded and record.sha256 and migrator.is_relevant(path):
                relevant[name] = path
    for name, path in relevant.items():
        with contextlib.suppress(SourceError, OSError):
            yield from ((name, note) for note in migrator.findings(path))


def _comes_with_a_later_flax(note: Note) -> bool:
    """A call that has to stay Flax's may be one that Flax refuses."""
    is_about_flax = note.code.startswith("NC2") or note.code == Code.USE_COMPAT.id
    return is_about_flax and note.severity is not Severity.ADVICE
