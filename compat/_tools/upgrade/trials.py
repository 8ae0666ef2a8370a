"""Try a set of proposals: apply them, set the pins by an audit, and verify the result."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from compat._tools.findings.report import ModeName, read_report
from compat._tools.output import count
from compat._tools.upgrade import pins
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.runs import printed
from compat._tools.upgrade.runs.launching import Ran, Runs
from compat._tools.upgrade.start import Start
from compat._tools.verify.comparing import rendering
from compat._tools.verify.comparing.verdict import Verdict

_MODES: tuple[ModeName, ...] = ("tree", "legacy")
"""The goal, and the default in which the program may go on running."""


class Failure(NamedTuple):
    reason: str
    details: str = ""


class Trial(NamedTuple):
    project: Project
    needs: list[pins.Need]
    failure: Failure | None = None
    blamed: Mapping[Proposal, str] = {}
    """Those that are known to be at fault, each with the reason."""
    verdicts: Sequence[Verdict] = ()
    """In tree mode: here, and then in the other environment."""
    printed: Sequence[str] = ()
    """By the runs whose rounding did not grow."""


class Trials:
    def __init__(self, start: Start, runs: Runs, unpinnings: Collection[Proposal]) -> None:
        self._start, self._runs, self._unpinnings = start, runs, unpinnings
        self._first_needs = pins.needs(
            start.migrated, start.original.audited.report, is_current=False
        )
        self._trusted = [start.audited.stream("stdout")]

    def attempt(self, chosen: Sequence[Proposal], python: str | None) -> Trial:
        """With `python`, it must verify in that environment too."""
        project, declined = self._start.migrated, {}
        for proposal in chosen:
            try:
                project = proposal.apply(project)
            except Declined as why:
                declined[proposal] = str(why)
        trial = Trial(project, self._first_needs, blamed=declined)
        if declined:
            return trial._replace(failure=Failure("a conversion was declined"))
        title = count(len(chosen), "change") if chosen else "the migration alone"
        if any(it.affects_pins for it in chosen):
            trial = self._with_pins_set(trial, chosen, title)
        for mode in _MODES:
            trial = self._verified(trial, title, self._start.recorded, mode, sys.executable)
        if chosen and not trial.failure and (lines := self.misprint(trial)):
            reason = "the program printed `{1}` in place of `{0}`".format(*lines)
            return trial._replace(failure=Failure(reason))
        return (
            self._verified(trial, title, self._start.recorded, "tree", python) if python else trial
        )

    def attempt_anew(
        self, proposal: Proposal, proven: Trial, chosen: Sequence[Proposal], python: str | None
    ) -> Trial:
        """For one that changes the numbers. Tree mode is compared with legacy mode instead."""
        try:
            trial = Trial(proposal.apply(proven.project), proven.needs)
        except Declined as reason:
            return proven._replace(failure=Failure(str(reason)))
        title = "the new masks"
        trial = self._with_pins_set(trial, [*chosen, proposal], title)
        for each in filter(None, (sys.executable, python)):
            if not trial.failure:
                contents = self._start.changed(trial.project)
                recorded = self._runs.run(
                    f"recording {title}{_where(each)}", "record", contents, python=each
                )
                trial = trial._replace(
                    failure=_crash(recorded, "legacy", each) if recorded.status else None
                )
                trial = self._verified(trial, title, recorded, "tree", each)
        return trial

    def trust(self, plain: Trial) -> None:
        """What this prints in another way is not the doing of any proposal."""
        self._trusted += plain.printed

    def misprint(self, trial: Trial, *, is_strict: bool = False) -> tuple[str, str] | None:
        """Strictly, only the audited run of the original shows what varies anyway."""
        original, trusted = (
            self._start.recorded.stream("stdout"),
            self._trusted[: 1 if is_strict else None],
        )
        found = (printed.first_difference(original, trusted, it) for it in trial.printed)
        return next(filter(None, found), None)

    def original_differs(self) -> Failure | None:
        """From its own recording, in another run."""
        trial = Trial(self._start.original, [])
        title = "the program as it is"
        return self._verified(trial, title, self._start.recorded, "legacy", sys.executable).failure

    def _with_pins_set(self, trial: Trial, chosen: Sequence[Proposal], title: str) -> Trial:
        project = trial.project
        if not pins.pinned(project) and not any(it.cures for it in chosen):
            return trial
        ran = self._runs.run(f"auditing {title}", "audit", self._start.changed(project))
        if ran.status:
            return trial._replace(failure=_crash(ran, "legacy", sys.executable))
        trial = trial._replace(needs=pins.needs(project, read_report(ran.result), is_current=True))
        if blamed := {it: reason for it in chosen if (reason := self._uncured(trial, it))}:
            return trial._replace(failure=Failure(next(iter(blamed.values()))), blamed=blamed)
        held = {project.site_at(it.mark) for it in self._unpinnings if it not in chosen}
        wanted = [
            it for it in pins.changes(project, trial.needs) if project.site_at(it.mark) not in held
        ]
        try:
            return trial._replace(project=pins.repinned(project, wanted))
        except Declined as reason:
            return trial._replace(failure=Failure(str(reason)))

    def _uncured(self, trial: Trial, proposal: Proposal) -> str | None:
        """A new obstacle may be another's doing, so it counts only where there is a fallback."""
        sites = set(map(trial.project.site_at, proposal.cures))
        before, now = (
            {
                code
                for it in needs
                if trial.project.site_at(it.mark) in sites
                for code in it.obstacles
            }
            for needs in (self._first_needs, trial.needs)
        )
        left = now & {proposal.code} or (now - before if proposal.fallback else ())
        return next((f"even then, {code.meaning}" for code in left), None)

    def _verified(
        self, trial: Trial, title: str, against: Ran, mode: ModeName, python: str
    ) -> Trial:
        if trial.failure:
            return trial
        contents = self._start.changed(trial.project)
        title = f"verifying {title} in {mode} mode{_where(python)}"
        ran = self._runs.run(title, "verify", contents, mode=mode, python=python, against=against)
        verdict = (
            msgspec.json.decode(ran.result.read_bytes(), type=Verdict)
            if ran.result.exists()
            else None
        )
        if verdict is None or verdict.outcome == "failed":
            return trial._replace(failure=_crash(ran, mode, python))
        if ran.status:
            reason = f"in {mode} mode{_where(python)}, {_difference(verdict)}"
            return trial._replace(failure=Failure(reason, rendering.to_text(verdict)))
        if unseen := ran.unloaded(contents):
            return trial._replace(
                failure=Failure(
                    f"{unseen[0]} is not imported in the usual way, so no change to it can be tried"
                )
            )
        if verdict.outcome == "same" and python == sys.executable:
            trial = trial._replace(printed=[*trial.printed, ran.stream("stdout")])
        return trial._replace(verdicts=[*trial.verdicts, verdict]) if mode == "tree" else trial


def _where(python: str) -> str:
    return "" if python == sys.executable else f" with {python}"


def _crash(ran: Ran, mode: ModeName, python: str) -> Failure:
    return Failure(
        f"in {mode} mode{_where(python)}, the program failed: {ran.cause}", ran.last_lines
    )


def _difference(verdict: Verdict) -> str:
    if not (found := verdict.difference):
        return "rounding hid whether the numbers are the same"
    what = found.subject if found.call is None else f"call {found.number} of {found.subject}"
    return f"{what} differed: {found.message}" + "".join(f" ({it.path})" for it in found.leaves[:1])
