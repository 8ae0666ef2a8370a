"""Find the proposals that hold together. All are tried at once, and halved only on a failure."""

from collections.abc import Sequence

from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.runs.checks import Check, Failed
from compat._tools.upgrade.trials import Blamed, Trial, Trials


class Search:
    def __init__(self, trials: Trials, proposals: Sequence[Proposal]) -> None:
        self._trials = trials
        self._checks: list[Check] = []
        self.kept = list(proposals)
        self.refused: dict[Proposal, str] = {}
        """Each with the reason."""

    def require(self, check: Check) -> Trial:
        """Takes back what fails it. Raises Failed, and takes back none, if the migration does."""
        self._checks.append(check)
        self._is_migration_proven = False
        self.kept = self._settle([], self.kept)
        return self._trials.attempt(self.kept, self._checks)

    def _settle(self, kept: list[Proposal], candidates: list[Proposal]) -> list[Proposal]:
        while candidates and (failure := self._failure([*kept, *candidates])):
            known = failure.reasons if isinstance(failure, Blamed) else {}
            blamed = {it: known[it] for it in candidates if it in known}
            if not blamed and not self._is_migration_proven:
                self._trials.attempt([], self._checks)
                self._is_migration_proven = True
                continue  # It may have shown that a printed number varies anyway.
            if not blamed and len(candidates) > 1:
                half = len(candidates) // 2
                return self._settle(self._settle(kept, candidates[:half]), candidates[half:])
            blamed = blamed or {candidates[0]: f"it was taken back: {failure.reason}"}
            self.refused |= {it: reason for it, reason in blamed.items() if not it.fallback}
            replaced = (it.fallback if it in blamed else it for it in candidates)
            candidates = list(filter(None, replaced))
        return [*kept, *candidates]

    def _failure(self, chosen: list[Proposal]) -> Failed | None:
        try:
            self._trials.attempt(chosen, self._checks)
        except Failed as failure:
            return failure
        return None
