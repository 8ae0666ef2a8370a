"""Rewrite and name each file in turn, then give the findings."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from compat._tools.atomic import is_replaceable, write_atomically
from compat._tools.errors import EXIT_ERROR
from compat._tools.findings.codes import Code
from compat._tools.findings.report import Location, read_report
from compat._tools.migrate import summary
from compat._tools.migrate.evidence import place
from compat._tools.migrate.files.discovery import find_files
from compat._tools.migrate.files.interrupts import uninterrupted
from compat._tools.migrate.files.patches import unified_diff
from compat._tools.migrate.files.shadowing import refuse_shadowing
from compat._tools.migrate.migrator import Migration, Migrator
from compat._tools.migrate.rules.old_optimizer.survey import OptimizerSurvey
from compat._tools.migrate.written_for import find_written_for
from compat._tools.output import count, say, with_progress, writing_to
from compat._tools.syntax.tree import SourceError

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
        for migrations in run.batches(files):
            run.carry_out(migrations)
    except KeyboardInterrupt:
        # A later run cannot repeat what the audit said about a file that has been rewritten.
        run.conclude(len(files), "Interrupted: ")
        raise
    run.conclude(len(files))
    return EXIT_ERROR if run.failures else int(run.changed > 0)


def work_out(files: list[Path], audit: Path) -> tuple[list[Migration], dict[Path, str]]:
    """What `migrate` would write, and why it would leave some files alone."""
    codes = frozenset(Code)
    run = _Run(
        Options(audit=audit, from_flax=None, codes=codes, writes=False, diff=False, fold=True)
    )
    return [migration for batch in run.batches(files) for migration in batch], run.failures


class _Run:
    def __init__(self, options: Options) -> None:
        self.changed = 0
        self.failures: dict[Path, str] = {}
        self._findings: list[summary.PlacedNote] = []
        self._options = options
        self._report = report = read_report(options.audit) if options.audit else None
        self._codes = options.codes
        self._migrator = Migrator(report, self._codes, find_written_for(options.from_flax, report))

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

    def batches(self, files: list[Path]) -> Iterator[list[Migration]]:
        files = [f for f, relevant in self._each(files, self._migrator.is_relevant) if relevant]
        refuse_shadowing(files)
        self._warn_about_audit(files)
        # The uses of one optimizer can span the audited files, which then change together.
        has_optimizers = self._report and self._report.optimizers
        tied = {file for file in files if has_optimizers and self._migrator.audited_name(file)}
        find_held = self._survey(files)
        while True:
            held = find_held()
            migrations = list(self._migrations([file for file in files if file in tied], held))
            # A file that failed may hold a part of an optimizer that other migrations rewrite.
            if find_held().keys() == held.keys():
                break
        yield migrations
        for migration in self._migrations([file for file in files if file not in tied], held):
            yield [migration]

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

    def _migrations(self, files: list[Path], held: dict[Location, str]) -> Iterator[Migration]:
        work_out = partial(self._migrator.work_out, held_optimizers=held)
        # Names and patches would run through a bar on the same terminal.
        found = self._each(files, work_out, "Migrating", bar=not sys.stdout.isatty())
        return (migration for _, migration in found if self._is_writable(migration))

    def carry_out(self, migrations: list[Migration]) -> None:
        writes = self._options.writes
        with uninterrupted() if writes else contextlib.nullcontext():
            done = [p for p in migrations if not writes or self.attempt(p.path, partial(_write, p))]
            for migration in done:
                self._tell(migration)

    def _tell(self, migration: Migration) -> None:
        if migration.edits:
            self.changed += 1
            _name(migration, self._options)
        place_of = migration.document.places(migration.edits if self._options.writes else [])
        told = {}  # once for a line, in however many columns
        for note in migration.notes:
            line = place_of(note.position)
            told[line, note.code, note.problem] = summary.PlacedNote(
                f"{migration.path}:{line}", note
            )
        self._findings += told.values()
        if migration.document.unread:
            self.fail(migration.path, "; ".join(migration.document.unread))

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

    def _is_writable(self, migration: Migration) -> bool:
        if self._options.writes and migration.edits and not is_replaceable(migration.path):
            self.fail(migration.path, "cannot be written: the file or its folder is read-only")
        return migration.path not in self.failures

    def _survey(self, files: list[Path]) -> Callable[[], dict[Location, str]]:
        """Gives the optimizers that must go on holding their models, as the failures now stand."""
        report = self._report
        if report is None or not report.optimizers:
            return lambda: {}
        if Code.OLD_OPTIMIZER not in self._codes:
            return lambda: {place(record): "its rule is off" for record in report.optimizers}
        survey = OptimizerSurvey(report)
        inspect = partial(self._migrator.inspect, modules=survey.modules)
        for path, rewrite in self._each(files, inspect, "Finding optimizers"):
            survey.add(str(path), rewrite)
        return lambda: survey.held(
            set(filter(None, map(self._migrator.audited_name, self.failures)))
        )

    def _warn_about_audit(self, files: list[Path]) -> None:
        if self._report is None:
            return
        if not self._report.completed:
            say("warning: the audited program failed, so its audit is partial", sys.stderr)
        if files and not any(map(self._migrator.audited_name, files)):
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


def _write(migration: Migration) -> bool:
    if migration.edits:
        if migration.path.read_bytes() != migration.old:
            raise SourceError("was changed by something else during the run")
        write_atomically(migration.path, migration.new)
    return True


def _name(migration: Migration, options: Options) -> None:
    if options.diff:
        with writing_to(sys.stdout):
            sys.stdout.buffer.write(unified_diff(migration.path, migration.old, migration.new))
    else:
        say(f"{'Rewrote' if options.writes else 'Would rewrite'} {migration.path}", sys.stdout)
