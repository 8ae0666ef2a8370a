"""Word what an upgrade did: what it converted, what it left and why, and its verdict."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate import summary
from compat._tools.output import count
from compat._tools.syntax.sites import SourceSite
from compat._tools.upgrade import pins
from compat._tools.upgrade.code.project import Mark, Project
from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.start import Start
from compat._tools.upgrade.trials import Trial
from compat._tools.verify.comparing.verdict import Verdict

_FOR_GOOD = frozenset({Code.TIED_WEIGHTS, Code.REFERENCE_CYCLE})
_SHOWN_PATHS = 2
_SHOWN_FILES = 5


def changes(
    trial: Trial, kept: Sequence[Proposal], refused: Mapping[Proposal, str]
) -> Iterator[str]:
    project = trial.project
    yield from _section(
        project, "Converted", ((it.mark, f"{it.code.id} {it.outcome}") for it in kept)
    )
    told = ((it.mark, f"{it.code.id} {why}") for it, why in refused.items() if not it.is_optional)
    yield from _section(project, "Not converted", told)
    needs: dict[SourceSite | None, list[pins.Need]] = {}
    for need in trial.needs:
        needs.setdefault(project.site_at(need.mark), []).append(need)
    pinned = pins.pinned(project)
    causes = ((project.mark(site.node), _why_pinned(site, needs.get(site, []))) for site in pinned)
    yield from _section(project, "Left in graph mode", causes)
    if any(_FOR_GOOD & need.obstacles for site in pinned for need in needs.get(site, [])):
        yield "Tied weights and cycles are what graph mode is for. Their pins are there to stay."


def _why_pinned(site: SourceSite, needs: list[pins.Need]) -> str:
    if not needs:
        return f"{site.name}: {Code.NOT_EXERCISED.id} it never ran"
    causes = {}
    for run in (run for need in needs for run in need.runs):
        for finding in run.findings:
            if code := pins.OBSTACLES.get(finding.code):
                paths = ", ".join(finding.paths[:_SHOWN_PATHS])
                causes[code] = f"{code.id} {code.meaning}" + f" ({paths})" * bool(paths)
        if run.optimizers:
            causes[Code.OLD_OPTIMIZER] = f"{Code.OLD_OPTIMIZER.id} an optimizer holds its model"
    other = (
        Code.GRAD_WRT
        if any(getattr(run, "grad", None) for it in needs for run in it.runs)
        else Code.PIN_MODE
    )
    return f"{site.name}: {'; '.join(causes.values()) or f'{other.id} {other.meaning}'}"


def _section(project: Project, title: str, entries: Iterable[tuple[Mark, str]]) -> Iterator[str]:
    """One line for all the places of which the same is said."""
    places: dict[str, dict[str, None]] = {}
    for mark, text in sorted(entries, key=lambda entry: (entry[0].file, project.now(entry[0]))):
        places.setdefault(text, {})[project.place(mark)] = None
    if places:
        yield f"{title}:"
    for text, (first, *others) in places.items():
        yield f"  {first}: {text}" + f" (also {', '.join(others)})" * bool(others)


def findings(start: Start, project: Project) -> Iterator[str]:
    """Migrate's, where no run on this Flax would show them."""
    notes = [
        summary.PlacedNote(project.place(mark), note)
        for mark, note in start.notes
        if note.severity is not Severity.ADVICE or note.code == Code.SAVED_STATE.id
    ]
    if notes:
        yield "Left to you:"
    yield from (f"  {line}" for line in summary.lines(list(dict.fromkeys(notes)), fold=True))


def unmigrated(names: Sequence[str]) -> Iterator[str]:
    if names:
        more = f" and {len(names) - _SHOWN_FILES} more" * (len(names) > _SHOWN_FILES)
        yield (
            f"Not changed, since the run did not load them or they lie outside the project: "
            f"{', '.join(names[:_SHOWN_FILES])}{more}. Upgrade or migrate them too."
        )


def compared(verdict: Verdict) -> str:
    done = verdict.compared
    alike = "bit for bit" if done.identical == done.arrays else "but for rounding"
    return f"{count(done.calls, 'call')} and {count(done.modules, 'module')} are the same, {alike}"
