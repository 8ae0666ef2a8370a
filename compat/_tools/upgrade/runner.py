"""Record, audit, migrate, convert and verify in memory, and only then write."""

import contextlib
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from compat._tools.migrate.files.patches import unified_diff
from compat._tools.output import count, say, writing_to
from compat._tools.running.program import UserProgram
from compat._tools.upgrade import conversions, summary, writing
from compat._tools.upgrade.conversions import needless_pin
from compat._tools.upgrade.conversions.layer_rngs import new_masks
from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.runs.launching import Runs, flax_of
from compat._tools.upgrade.search import Hopeless, Search
from compat._tools.upgrade.start import Start, start
from compat._tools.upgrade.trials import Failure, Trial, Trials

EXIT_NOT_VERIFIED = 1
_WARNING = (
    "compat upgrade will run `{}` several times, with its output hidden. Each run writes what the "
    "program writes, such as checkpoints and logs. The source stays as it is until all is verified."
)
_OFFER = (
    "--new-masks would give the layers that still share an Rngs a stream each, as today's Flax "
    "does. That needs no shim and no pin, but changes the random numbers."
)
_NEW_MASKS = (
    "That was before the new masks. They change the dropout masks, the weights that are made after "
    "such a layer, and all that follows, and none of this could be compared with the original. With "
    "them, tree mode agrees with legacy mode."
)


@dataclass(frozen=True, kw_only=True)
class Options:
    python: str | None
    diff: bool
    calls: int | None
    new_masks: bool


@dataclass
class _Outcome:
    trial: Trial
    kept: list[Proposal]
    refused: dict[Proposal, str]
    failure_there: Failure | None
    """In the environment of `--python`."""
    remarks: list[str] = field(default_factory=list)


def upgrade(program: UserProgram, options: Options) -> int:
    """Returns the exit status."""
    if not program.is_module:
        program.require_script()
    other_flax = options.python and flax_of(options.python)
    say(_WARNING.format(" ".join(program.command)), sys.stderr)
    with _cleaning_up_on_sigterm(), tempfile.TemporaryDirectory(prefix="compat-") as folder:
        runs = Runs(program, options.calls, Path(folder))
        begun = start(program, runs)
        if not options.diff:
            writing.require_writable(list(begun.changed(begun.migrated)))
        unpinnings = list(needless_pin.propose(begun.migrated))
        trials = Trials(begun, runs, unpinnings)
        try:
            outcome = _prove(
                trials, [*unpinnings, *conversions.proposals(begun.migrated)], options.python
            )
        except Hopeless as error:
            _tell(_why_hopeless(begun, trials, error.failure), options)
            return EXIT_NOT_VERIFIED
        verdict = list(_verdict(begun, outcome, other_flax, options))
        _add_new_masks(trials, outcome, options)
    project = outcome.trial.project
    changes = {
        name: (begun.original.contents[name], new) for name, new in begun.changed(project).items()
    }
    _carry_out(changes, options)
    lines = [
        *summary.changes(outcome.trial, outcome.kept, outcome.refused),
        *summary.findings(begun, project),
        *summary.unmigrated(begun.unmigrated),
        _files_line(list(changes), options),
        *verdict,
        *outcome.remarks,
    ]
    _tell(iter(lines), options)
    return EXIT_NOT_VERIFIED if outcome.failure_there else 0


def _prove(trials: Trials, proposals: list[Proposal], python: str | None) -> _Outcome:
    search = Search(trials, proposals, None)
    refused, failure = search.refused, None
    if python:
        try:
            search = Search(trials, search.kept, python)
        except Hopeless as error:
            failure = error.failure
    outcome = _Outcome(search.trial, search.kept, refused | search.refused, failure)
    if lines := trials.misprint(search.trial, is_strict=True):
        remark = "Check this, unless it is a time or the like: the program printed `{1}` in place of `{0}`."
        outcome.remarks.append(remark.format(*lines))
    return outcome


def _add_new_masks(trials: Trials, outcome: _Outcome, options: Options) -> None:
    proposal = new_masks.proposal(outcome.trial.project)
    if not options.new_masks or not proposal:
        outcome.remarks += [_OFFER] * bool(proposal)
        outcome.remarks += ["No layer needed new masks."] * options.new_masks
        return
    python = None if outcome.failure_there else options.python
    trial = trials.attempt_anew(proposal, outcome.trial, outcome.kept, python)
    if trial.failure:
        outcome.refused[proposal] = f"the layers get no new masks: {trial.failure.reason}"
        return
    outcome.trial = trial
    outcome.kept.append(proposal)
    outcome.refused = {
        it: why for it, why in outcome.refused.items() if it.code not in new_masks.CODES
    }
    outcome.remarks.append(_NEW_MASKS)


def _verdict(
    begun: Start, outcome: _Outcome, other_flax: str | None, options: Options
) -> Iterator[str]:
    releases = begun.original.audited.report.environment.flax, other_flax
    for flax, verdict in zip(releases, outcome.trial.verdicts, strict=False):
        yield f"Verified in tree mode on flax {flax}: {summary.compared(verdict)}."
    if failure := outcome.failure_there:
        yield (
            f"Not verified on flax {other_flax}: {failure.reason}. The migrated program does that "
            "without any conversion too, so the cause is a change of JAX or Flax."
        )
        yield failure.details
    elif not options.python:
        yield "To verify on a newer Flax too, pass --python with that environment's Python."


def _why_hopeless(begun: Start, trials: Trials, failure: Failure) -> Iterator[str]:
    if unsteady := trials.original_differs():
        yield unsteady.details
        yield (
            f"Not verified, and nothing was changed: the program does not repeat its own run "
            f"({unsteady.reason}). Fix its seeds, and keep it from reading what a run has written."
        )
        return
    yield from summary.findings(begun, begun.original)
    yield failure.details
    yield (
        f"Not verified, and nothing was changed: migrated, and without any conversion, "
        f"{failure.reason}. Mend the cause, or go step by step with `compat migrate`."
    )


def _carry_out(changes: writing.Changes, options: Options) -> None:
    if options.diff:
        with writing_to(sys.stdout):
            for name, (old, new) in changes.items():
                sys.stdout.buffer.write(unified_diff(Path(name), old, new))
    elif changes:
        writing.write_all(changes)


def _files_line(names: list[str], options: Options) -> str:
    verb = "Would rewrite" if options.diff else "Rewrote"
    return (
        f"{verb} {count(len(names), 'file')}: {', '.join(names)}"
        if names
        else "No file needs a change."
    )


def _tell(lines: Iterator[str], options: Options) -> None:
    """With `--diff`, stdout is only the patch."""
    say("\n".join(filter(None, lines)), sys.stderr if options.diff else sys.stdout)


@contextlib.contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Or the run would go on, and its recording would stay."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
