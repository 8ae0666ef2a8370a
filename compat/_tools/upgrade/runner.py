"""Record, audit, migrate, convert and verify in memory, and only then write."""

import contextlib
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from compat._tools.migrate.files.patches import unified_diff
from compat._tools.output import say, writing_to
from compat._tools.running.program import UserProgram
from compat._tools.upgrade import conversions, summary, writing
from compat._tools.upgrade.conversions import needless_pin
from compat._tools.upgrade.conversions.layer_rngs import new_masks
from compat._tools.upgrade.runs.checks import LEGACY, TREE, Check, Failed
from compat._tools.upgrade.runs.launching import Runs, flax_of
from compat._tools.upgrade.search import Search
from compat._tools.upgrade.start import Start, start
from compat._tools.upgrade.summary import Outcome
from compat._tools.upgrade.trials import Trials

EXIT_NOT_VERIFIED = 1


@dataclass(frozen=True, kw_only=True)
class Options:
    python: str | None
    diff: bool
    calls: int | None
    new_masks: bool


def upgrade(program: UserProgram, options: Options) -> int:
    """Returns the exit status."""
    if not program.is_module:
        program.require_script()
    other_flax = options.python and flax_of(options.python)
    say(summary.WARNING.format(shlex.join(program.command)), sys.stderr)
    with _interruptible(), tempfile.TemporaryDirectory(prefix="compat-") as folder:
        runs = Runs(program, options.calls, Path(folder))
        begun = start(program, runs)
        if not options.diff:
            writing.require_writable(list(begun.changed(begun.migrated)))
        unpinnings = list(needless_pin.propose(begun.migrated))
        trials = Trials(begun, runs, unpinnings)
        search = Search(trials, [*unpinnings, *conversions.proposals(begun.migrated)])
        try:
            outcome = _prove(trials, search, options)
        except Failed as failure:
            _tell(_why_not(begun, trials, failure), options)
            return EXIT_NOT_VERIFIED
    changed = begun.changed(outcome.trial.project)
    _carry_out({name: (begun.original.contents[name], changed[name]) for name in changed}, options)
    _tell(summary.lines(begun, outcome, other_flax, is_written=not options.diff), options)
    return EXIT_NOT_VERIFIED if outcome.failure_there else 0


def _prove(trials: Trials, search: Search, options: Options) -> Outcome:
    search.require(TREE)
    trial, failure_there = search.require(LEGACY), None
    if options.python:
        try:
            trial = search.require(Check("tree", options.python))
        except Failed as failure:
            failure_there = failure
    misprint = trials.misprint(trial)
    outcome = Outcome(trial, search.kept, search.refused, failure_there, misprint)
    proposal = new_masks.proposal(trial.project)
    if proposal and options.new_masks:
        try:
            outcome.trial = trials.attempt_anew(proposal, trial, search.kept, "the new masks")
        except Failed as failure:
            outcome.refused[proposal] = f"the layers get no new masks: {failure.reason}"
        else:
            outcome.masks = "new"
            outcome.kept.append(proposal)
    elif options.new_masks:
        outcome.masks = "needless"
    elif proposal and new_masks.is_possible(proposal, trial.project):
        outcome.masks = "offered"
    return outcome


def _why_not(begun: Start, trials: Trials, failure: Failed) -> Iterator[str]:
    try:
        trials.attempt_original()
    except Failed as unsteady:
        return summary.of_unsteady_program(unsteady)
    return summary.of_failed_migration(begun, failure)


def _carry_out(changes: writing.Changes, options: Options) -> None:
    if options.diff:
        with writing_to(sys.stdout):
            for name, (old, new) in changes.items():
                sys.stdout.buffer.write(unified_diff(Path(name), old, new))
    elif changes:
        writing.write_all(changes)


def _tell(lines: Iterable[str], options: Options) -> None:
    """With `--diff`, stdout is only the patch."""
    say("\n".join(filter(None, lines)), sys.stderr if options.diff else sys.stdout)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Or the run would go on after a signal, and its recording would stay."""
    numbers = [it for it in signal.Signals if it.name in ("SIGHUP", "SIGTERM")]
    fatal = [it for it in numbers if signal.getsignal(it) is signal.SIG_DFL]  # unlike under nohup
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        say("Interrupted. Nothing was changed.", sys.stderr)
        raise
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
