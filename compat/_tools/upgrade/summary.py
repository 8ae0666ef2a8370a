"""Word what an upgrade did: what it converted, what it left and why, and its verdict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from compat._tools.api_names import OLD_OPTIMIZER
from compat._tools.findings.codes import Code, Severity
from compat._tools.findings.report import Site
from compat._tools.migrate import summary
from compat._tools.output import count
from compat._tools.syntax.sites import SourceSite
from compat._tools.upgrade import pins
from compat._tools.upgrade.code.project import Mark, Project
from compat._tools.upgrade.conversions.layer_rngs import new_masks
from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.runs.checks import LEGACY, Failed
from compat._tools.upgrade.start import Start
from compat._tools.upgrade.trials import Trial

WARNING = (
    "compat upgrade will run `{}` several times, with its output hidden. Each run writes what the "
    "program writes, such as checkpoints and logs. The source stays as it is until the end."
)
_MASKS = {
    "kept": "",
    "needless": "No layer needed new masks.",
    "offered": "--new-masks would give a stream of its own to each layer that still shares an "
    "Rngs, as today's Flax does. That needs no shim and no pin, but changes the random numbers.",
    "new": "That was before the new masks. They change the dropout masks, the weights that are "
    "drawn after such a layer, and all that follows. None of that could be compared with the "
    "original. With the new masks, tree mode agrees with legacy mode.",
}
_FOR_GOOD = frozenset({Code.TIED_WEIGHTS, Code.REFERENCE_CYCLE})
_SHOWN_PATHS = 2
_SHOWN_FILES = 5


@dataclass
class Outcome:
    trial: Trial
    kept: list[Proposal]
    refused: dict[Proposal, str]
    failure_there: Failed | None
    """In the environment of `--python`."""
    misprint: str | None
    masks: Literal["kept", "needless", "offered", "new"] = "kept"


def lines(
    start: Start, outcome: Outcome, other_flax: str | None, *, is_written: bool
) -> Iterator[str]:
    """Some are empty."""
    project = outcome.trial.project
    yield from _conversions(outcome)
    yield from _pins(outcome.trial)
    yield from _findings(start, project)
    if start.unmigrated:
        yield (
            "Not changed, since the run did not load them or they lie outside the project: "
            f"{_some(start.unmigrated)}. Upgrade or migrate them too."
        )
    if changed := list(start.changed(project)):
        verb = "Rewrote" if is_written else "Would rewrite"
        yield f"{verb} {count(len(changed), 'file')}: {_some(changed)}"
    else:
        yield "No file needs a change."
    yield from _verdict(outcome, start.original.audited.report.environment.flax, other_flax)


def of_unsteady_program(failure: Failed) -> Iterator[str]:
    yield failure.details
    yield (
        "Not verified, and nothing was changed: the program does not repeat its own run. "
        "Fix its seeds, and keep it from reading what an earlier run has written."
    )


def of_failed_migration(start: Start, failure: Failed) -> Iterator[str]:
    yield from _findings(start, start.original)
    yield failure.details
    yield (
        "Not verified, and nothing was changed: migrated, and without any conversion, "
        f"{failure.reason}. Mend the cause, or go step by step with `compat migrate`."
    )


def _conversions(outcome: Outcome) -> Iterator[str]:
    project, moot = outcome.trial.project, new_masks.CODES if outcome.masks == "new" else ()
    kept = ((it.mark, f"{it.code.id} {it.outcome}") for it in outcome.kept)
    yield from _section(project, "Converted", kept)
    refused = (
        (it.mark, f"{it.code.id} {reason}")
        for it, reason in outcome.refused.items()
        if not it.is_optional and it.code not in moot
    )
    yield from _section(project, "Not converted", refused)


def _pins(trial: Trial) -> Iterator[str]:
    project = trial.project
    pinned: dict[SourceSite, list[pins.Need]] = {site: [] for site in pins.pinned(project)}
    for need in trial.needs:
        if (site := project.site_at(need.mark)) and site in pinned:
            pinned[site].append(need)
    causes = (
        (project.mark(it.node), f"{it.name}: {_why(project, needs)}")
        for it, needs in pinned.items()
    )
    yield from _section(project, "Left in graph mode", causes)
    if any(_FOR_GOOD & need.obstacles for needs in pinned.values() for need in needs):
        yield "Tied weights and cycles are what graph mode is for. Their pins are there to stay."


def _why(project: Project, needs: list[pins.Need]) -> str:
    if not (runs := [run for need in needs for run in need.runs]):
        return f"{Code.NOT_EXERCISED.id} it never ran"
    causes = {
        code: code.meaning + f" ({', '.join(it.paths[:_SHOWN_PATHS])})" * bool(it.paths)
        for run in runs
        for it in run.findings
        if (code := pins.OBSTACLES.get(it.code))
    }
    if any(run.optimizers for run in runs) and project.references(OLD_OPTIMIZER):
        causes[Code.OLD_OPTIMIZER] = "an optimizer holds its model"
    if not causes and any(isinstance(it, Site) and it.grad and it.grad.modules for it in runs):
        causes[Code.GRAD_WRT] = Code.GRAD_WRT.meaning
    causes = causes or {Code.PIN_MODE: "it came with this pin"}
    return "; ".join(f"{code.id} {cause}" for code, cause in causes.items())


def _section(project: Project, title: str, entries: Iterable[tuple[Mark, str]]) -> Iterator[str]:
    """One line for all the places of which the same is said."""
    places: dict[str, dict[str, None]] = {}
    for mark, text in sorted(entries, key=lambda entry: (entry[0].file, project.now(entry[0]))):
        places.setdefault(text, {})[project.place(mark)] = None
    yield f"{title}:" * bool(places)
    for text, (first, *others) in places.items():
        yield f"  {first}: {text}" + f" (also {', '.join(others)})" * bool(others)


def _findings(start: Start, project: Project) -> Iterator[str]:
    """Those of migrate that no pin stands for."""
    notes = [
        summary.PlacedNote(project.place(mark), note)
        for mark, note in start.notes
        if note.severity is not Severity.ADVICE or note.code == Code.SAVED_STATE.id
    ]
    yield "Left to you:" * bool(notes)
    yield from (f"  {line}" for line in summary.lines(notes, fold=True))


def _verdict(outcome: Outcome, flax: str, other_flax: str | None) -> Iterator[str]:
    for check, (verdict, _) in outcome.trial.passed.items():
        if check != LEGACY:
            done = verdict.compared
            yield (
                f"Verified in tree mode on flax {other_flax if check.python else flax}: "
                f"{count(done.calls, 'call')} and {count(done.modules, 'module')} agree"
                + ", bit for bit" * (done.identical == done.arrays)
                + ", but for rounding that grew" * (verdict.outcome == "rounding")
                + "."
            )
    yield _MASKS[outcome.masks]
    if outcome.misprint:
        yield f"Check this, unless it is a time or the like: {outcome.misprint}."
    if failure := outcome.failure_there:
        yield failure.details
        yield (
            f"Not verified on flax {other_flax}: {failure.reason}. That is so without any "
            + "conversion too"
            + (", so the cause is a change of JAX or Flax." if failure.is_sure else ".")
        )


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN_FILES} more" * (len(names) > _SHOWN_FILES)
    return ", ".join(names[:_SHOWN_FILES]) + more
