"""Plan every file, then write the changes and say what happened."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from compat._tools.atomic import write_atomically
from compat._tools.codes import Code
from compat._tools.errors import EXIT_ERROR
from compat._tools.migrate.discovery import find_files
from compat._tools.migrate.evidence import place
from compat._tools.migrate.optimizer_survey import OptimizerSurvey
from compat._tools.migrate.output import count, say, with_progress
from compat._tools.migrate.plan import Plan, Planner
from compat._tools.migrate.shadowing import refuse_shadowing
from compat._tools.report import Location, Report, read_report
from compat._tools.source import SourceError

T = TypeVar("T")


def migrate(
    paths: Sequence[Path], audit: Path | None, *, codes: frozenset[Code], check: bool, diff: bool
) -> int:
    """Returns the exit status."""
    run = _Run(read_report(audit) if audit else None, codes, writes=not (check or diff))
    files = find_files(paths, run.fail)
    plans = run.plan(files)
    if run.writes:
        plans = [plan for plan in plans if run.attempt(plan.path, partial(_write, plan))]
    for plan in plans:
        _show(plan, written=run.writes, diff=diff)
    for path, cause in run.failures.items():
        say(f"{path}: error: {cause}", sys.stderr)
    changed = sum(bool(plan.edits) for plan in plans)
    summary = [f"{changed} of {count(len(files), 'file')} "]
    summary[0] += "rewritten" if run.writes else "would be rewritten"
    if notes := sum(len(plan.notes) for plan in plans):
        summary.append(f"{count(notes, 'finding')} left to you")
    if run.failures:
        summary.append(count(len(run.failures), "error"))
    say(", ".join(summary) + ".", sys.stderr)
    return EXIT_ERROR if run.failures else int(changed > 0)


class _Run:
    def __init__(self, report: Report | None, codes: frozenset[Code], *, writes: bool) -> None:
        self.writes = writes
        self.failures: dict[Path, str] = {}
        self._report = report
        self._codes = codes
        self._planner = Planner(report, codes)

    def fail(self, path: Path, cause: str) -> None:
        self.failures.setdefault(path, cause)

    def attempt(self, path: Path, action: Callable[[], T]) -> T | None:
        """One file's failure does not stop the others."""
        try:
            return action()
        except SourceError as error:
            self.fail(path, str(error))
        except OSError as error:
            self.fail(path, error.strerror or str(error))
        return None

    def plan(self, files: list[Path]) -> list[Plan]:
        files = [f for f, relevant in self._each(files, self._planner.is_relevant) if relevant]
        refuse_shadowing(files)
        self._warn_about_audit(files)
        find_held = self._survey(files)
        while True:
            held = find_held()
            planned = self._each(
                files, partial(self._planner.plan, held_optimizers=held), "Migrating"
            )
            plans = [plan for _, plan in planned if self._is_writable(plan)]
            # A file that failed may hold a part of an optimizer that other plans rewrite.
            if find_held().keys() == held.keys():
                return plans

    def _each(
        self, files: list[Path], action: Callable[[Path], T | None], title: str = "Reading"
    ) -> Iterator[tuple[Path, T]]:
        for path in with_progress([f for f in files if f not in self.failures], title):
            if (result := self.attempt(path, partial(action, path))) is not None:
                yield path, result

    def _is_writable(self, plan: Plan) -> bool:
        target = plan.path.resolve()
        if (
            self.writes
            and plan.edits
            and not all(os.access(p, os.W_OK) for p in (target, target.parent))
        ):
            self.fail(plan.path, "cannot be written: the file or its folder is read-only")
        return plan.path not in self.failures

    def _survey(self, files: list[Path]) -> Callable[[], dict[Location, str]]:
        report = self._report
        if report is None or not report.optimizers:
            return dict
        if Code.OLD_OPTIMIZER not in self._codes:
            return lambda: {place(record): "its rule is off" for record in report.optimizers}
        survey = OptimizerSurvey(report)
        for path, rewrite in self._each(files, self._planner.inspect, "Finding optimizers"):
            survey.add(str(path), rewrite)
        return lambda: survey.held(
            set(filter(None, map(self._planner.audited_name, self.failures)))
        )

    def _warn_about_audit(self, files: list[Path]) -> None:
        if self._report is None:
            return
        if not self._report.completed:
            say("warning: the audited program failed, so its audit is partial", sys.stderr)
        if files and not any(map(self._planner.audited_name, files)):
            root = self._report.root
            say(f"warning: the audit, made in {root}, covers none of these files", sys.stderr)


def _write(plan: Plan) -> bool:
    if plan.edits:
        if plan.path.read_bytes() != plan.old:
            raise SourceError("was changed by something else during the run")
        write_atomically(plan.path, plan.new)
    return True


def _show(plan: Plan, *, written: bool, diff: bool) -> None:
    stream = sys.stderr if diff else sys.stdout  # With --diff, stdout is only the patch.
    if plan.edits and diff:
        sys.stdout.buffer.write(plan.document.diff(plan.path.as_posix(), plan.edits))
        sys.stdout.buffer.flush()
    elif plan.edits:
        say(f"{'Rewrote' if written else 'Would rewrite'} {plan.path}", stream)
    for note in plan.notes:
        line = plan.document.label(note.position, plan.edits if written else [])
        say(f"{plan.path}:{line}: {note.code} {note.text}", stream)
