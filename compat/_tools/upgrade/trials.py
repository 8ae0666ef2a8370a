"""Try a set of proposals: apply them, set the pins by an audit, and verify the result."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.findings.report import read_report
from compat._tools.output import count
from compat._tools.upgrade import pins
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.runs import checks, printed
from compat._tools.upgrade.runs.checks import LEGACY, TREE, Check, Failed, Passed
from compat._tools.upgrade.runs.launching import Printed, Runs
from compat._tools.upgrade.start import Start


class Blamed(Failed):
    """It is known which proposals are at fault."""

    def __init__(self, reasons: Mapping[Proposal, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.reasons = reasons


class Trial(NamedTuple):
    project: Project
    needs: list[pins.Need]
    passed: Mapping[Check, Passed] = {}


class Trials:
    """Its attempts raise Failed."""

    def __init__(self, start: Start, runs: Runs, unpinnings: Collection[Proposal]) -> None:
        self._start, self._runs, self._unpinnings = start, runs, unpinnings
        self._needs = pins.needs(start.migrated, start.original.audited.report, is_current=False)
        self._original = [start.audited.printed]
        """What the original printed in other runs than the recorded one."""
        self._migrated: list[Printed] = []

    def attempt(self, chosen: Sequence[Proposal], wanted: Sequence[Check]) -> Trial:
        what = count(len(chosen), "change") if chosen else "the migration alone"
        trial = Trial(_applied(self._start.migrated, chosen), self._needs)
        if any(it.affects_pins for it in chosen):
            trial = self._with_pins_set(trial, chosen, what)
        contents, recorded = self._start.changed(trial.project), self._start.recorded
        passed = {it: checks.verify(self._runs, what, contents, it, recorded) for it in wanted}
        trial = trial._replace(passed=passed)
        if not chosen:
            self._migrated += _comparable_outputs(trial)
        elif misprint := self.misprint(trial, self._migrated):
            raise Failed(misprint)
        return trial

    def attempt_anew(
        self, proposal: Proposal, proven: Trial, kept: Sequence[Proposal], what: str
    ) -> Trial:
        """For one that changes the numbers. Tree mode is compared with legacy mode instead."""
        trial = proven._replace(project=_applied(proven.project, [proposal]))
        trial = self._with_pins_set(trial, [*kept, proposal], what)
        contents = self._start.changed(trial.project)
        for check in (it for it in proven.passed if it != LEGACY):
            recorded = checks.record(self._runs, what, contents, check._replace(mode="legacy"))
            checks.verify(self._runs, what, contents, check, recorded)
        return trial

    def attempt_original(self) -> None:
        checks.verify(self._runs, "the program as it is", {}, LEGACY, self._start.recorded)

    def misprint(self, trial: Trial, others: Sequence[Printed] = ()) -> str | None:
        """What varies in the original's runs or in `others` does not count."""
        recorded = self._start.recorded
        for output in _comparable_outputs(trial):
            if not _first_difference(recorded.printed, [*self._original, *others], output):
                continue
            title = "running the program as it is, since it may print the time"
            again = self._runs.run(title, "verify", {}, against=recorded, after=output)
            self._original.append(again.printed)
            if lines := _first_difference(recorded.printed, [*self._original, *others], output):
                return "the program printed `{1}` in place of `{0}`".format(*lines)
        return None

    def _with_pins_set(self, trial: Trial, chosen: Sequence[Proposal], what: str) -> Trial:
        project = trial.project
        ran = self._runs.run(f"auditing {what}", "audit", self._start.changed(project))
        if ran.status:
            raise LEGACY.crash(ran)
        trial = Trial(
            project, pins.needs(project, read_report(ran.result), is_current=True), trial.passed
        )
        if reasons := {it: reason for it in chosen if (reason := self._uncured(trial, it))}:
            raise Blamed(reasons)
        known = {project.site_at(it.mark): it.obstacles for it in self._needs}
        for need in trial.needs:
            for code in need.obstacles - known.get(project.site_at(need.mark), need.obstacles):
                raise Failed(f"it would bring {code.id}, since {code.meaning}")
        held = {project.site_at(it.mark) for it in self._unpinnings if it not in chosen}
        wanted = pins.changes(project, trial.needs)
        try:
            project = pins.repinned(
                project, [it for it in wanted if project.site_at(it.mark) not in held]
            )
        except Declined as reason:
            raise Failed(str(reason)) from None
        return trial._replace(project=project)

    def _uncured(self, trial: Trial, proposal: Proposal) -> str | None:
        """A new obstacle may be another's doing, so it counts only where there is a fallback."""
        before = _obstacles(trial.project, self._needs, proposal.cures)
        now = _obstacles(trial.project, trial.needs, proposal.cures)
        left = now & {proposal.code} or (now - before if proposal.fallback else ())
        return next((f"the rewrite would not be enough: {code.meaning}" for code in left), None)


def _applied(project: Project, chosen: Sequence[Proposal]) -> Project:
    reasons = {}
    for proposal in chosen:
        try:
            project = proposal.apply(project)
        except Declined as reason:
            reasons[proposal] = str(reason)
        except Exception as error:  # The runs so far may have taken hours.
            reasons[proposal] = f"nnx-compat has a fault here: {error!r}"
    if reasons:
        raise Blamed(reasons)
    return project


def _obstacles(project: Project, needs: list[pins.Need], marks: Sequence[Mark]) -> set[Code]:
    sites = set(map(project.site_at, marks))
    return {code for it in needs if project.site_at(it.mark) in sites for code in it.obstacles}


def _first_difference(
    original: Printed, others: list[Printed], candidate: Printed
) -> tuple[str, str] | None:
    streams = zip(original, candidate, *others, strict=True)
    found = (printed.first_difference(old, rest, new) for old, new, *rest in streams)
    return next(filter(None, found), None)


def _comparable_outputs(trial: Trial) -> list[Printed]:
    """Of the runs on this JAX in which rounding did not grow."""
    own = filter(None, map(trial.passed.get, (TREE, LEGACY)))
    return [it.printed for it in own if it.verdict.outcome == "same"]
