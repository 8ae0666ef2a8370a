"""Rewrite and name each file in turn, then give the findings."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from compat._tools.atomic import write_atomically
from compat._tools.errors import EXIT_ERROR
from compat._tools.findings.codes import Code
from compat._tools.findings.report import Location, read_report
from compat._tools.migrate import summary
from compat._tools.migrate.evidence import place
from compat._tools.migrate.files.discovery import find_files
from compat._tools.migrate.files.interrupts import uninterrupted
from compat._tools.migrate.files.shadowing import refuse_shadowing
from compat._tools.migrate.migrator import Migrator, Plan
from compat._tools.migrate.rules.old_optimizer.survey import OptimizerSurvey
from compat._tools.migrate.written_for import find_written_for
from compat._tools.output import count, say, with_progress
from compat._tools.syntax.source import SourceError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Options:
    audit: Path | None
    from_flax: str | None
    codes: frozenset[Code]
    writes: bool
    diff: bool
    fold: bool


def migrate(paths: Sequence[Path], options: Options) -> int:
    """Returns the exit status."""
    run = _Run(options)
    files = find_files(paths, run.fail)
    try:
        run.migrate(files)
    except KeyboardInterrupt:
        # A later run cannot repeat what the audit said about a file that has been rewritten.
        run.conclude(len(files), "Interrupted: ")
        raise
    run.conclude(len(files))
    return EXIT_ERROR if run.failures else int(run.changed > 0)


class _Run:
    def __init__(self, options: Options) -> None:
        self.changed = 0
        self.failures: dict[Path, str] = {}
        self._findings: list[summary.Finding] = []
        self._options = options
        self._report = report = read_report(options.audit) if options.audit else None
        self._codes = options.codes
        self._planner = Migrator(report, self._codes, find_written_for(options.from_flax, report))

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

    def migrate(self, files: list[Path]) -> None:
        files = [f for f, relevant in self._each(files, self._planner.is_relevant) if relevant]
        refuse_shadowing(files)
        self._warn_about_audit(files)
        # The uses of one optimizer can span the audited files, which then change together.
        has_optimizers = self._report and self._report.optimizers
        tied = {file for file in files if has_optimizers and self._planner.audited_name(file)}
        find_held = self._survey(files)
        while True:
            held = find_held()
            plans = list(self._plans([file for file in files if file in tied], held))
            # A file that failed may hold a part of an optimizer that other plans rewrite.
            if find_held().keys() == held.keys():
                break
        self._carry_out(plans)
        for plan in self._plans([file for file in files if file not in tied], held):
            self._carry_out([plan])

    def conclude(self, total: int, opening: str = "") -> None:
        stream = sys.stderr if self._options.diff else sys.stdout  # Or stdout is only the patch.
        for line in summary.lines(self._findings, fold=self._options.fold):
            say(line, stream)
        for path, cause in self.failures.items():
            say(f"{path}: error: {cause}", sys.stderr)
        done = "rewritten" if self._options.writes else "would be rewritten"
        parts = [f"{opening}{self.changed} of {count(total, 'file')} {done}"]
        if self._findings:
            parts.append(summary.tally(self._findings))
        if self.failures:
            parts.append(count(len(self.failures), "error"))
        say(", ".join(parts) + ".", sys.stderr)

    def _plans(self, files: list[Path], held: dict[Location, str]) -> Iterator[Plan]:
        plan = partial(self._planner.plan, held_optimizers=held)
        # Names and patches would run through a bar on the same terminal.
        planned = self._each(files, plan, "Migrating", bar=not sys.stdout.isatty())
        return (plan for _, plan in planned if self._is_writable(plan))

    def _carry_out(self, plans: list[Plan]) -> None:
        writes = self._options.writes
        with uninterrupted() if writes else contextlib.nullcontext():
            done = [p for p in plans if not writes or self.attempt(p.path, partial(_write, p))]
            for plan in done:
                if plan.edits:
                    self.changed += 1
                    _name(plan, self._options)
                told = {}  # once for a line, in however many columns
                for note in plan.notes:
                    line = plan.document.label(note.position, plan.edits if writes else [])
                    finding = summary.Finding(f"{plan.path}:{line}", note)
                    told[line, note.code, note.problem] = finding
                self._findings += told.values()
                if plan.document.unread:
                    self.fail(plan.path, "; ".join(plan.document.unread))

    def _each(
        self,
        files: list[Path],
        action: Callable[[Path], T | None],
        title: str = "Reading",
        *,
        bar: bool = True,
    ) -> Iterator[tuple[Path, T]]:
        for path in with_progress([f for f in files if f not in self.failures], title, bar=bar):
            with _without_garbage_collection():
                result = self.attempt(path, partial(action, path))
            if result is not None:
                yield path, result

    def _is_writable(self, plan: Plan) -> bool:
        target = plan.path.resolve()
        if (
            self._options.writes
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
        inspect = partial(self._planner.inspect, modules=survey.modules)
        for path, rewrite in self._each(files, inspect, "Finding optimizers"):
            survey.add(str(path), rewrite)
            rewrite.source.close()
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


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would search a file's growing tree again and again, and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _write(plan: Plan) -> bool:
    if plan.edits:
        if plan.path.read_bytes() != plan.old:
            raise SourceError("was changed by something else during the run")
        write_atomically(plan.path, plan.new)
    return True


def _name(plan: Plan, options: Options) -> None:
    if options.diff:
        sys.stdout.buffer.write(plan.document.diff(plan.path.as_posix(), plan.edits))
        sys.stdout.buffer.flush()
    else:
        say(f"{'Rewrote' if options.writes else 'Would rewrite'} {plan.path}", sys.stdout)
