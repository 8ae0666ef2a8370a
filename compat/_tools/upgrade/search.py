"""Find the proposals that hold together. All are tried at once, and halved only on a failure."""

from collections.abc import Sequence

from compat._tools.upgrade.conversions.proposal import Proposal
from compat._tools.upgrade.trials import Failure, Trial, Trials


class Hopeless(Exception):
    """The migrated program fails without any proposal."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Search:
    """Raises Hopeless. With `python`, each trial must verify in that environment too."""

    def __init__(self, trials: Trials, proposals: Sequence[Proposal], python: str | None) -> None:
        self._trials, self._python = trials, python
        self._is_plain_proven = False
        self.refused: dict[Proposal, str] = {}
        """Each with the reason."""
        self.kept = self._settle([], list(proposals))
        self.trial = self._attempt(self.kept) if self.kept else self._plain()

    def _settle(self, kept: list[Proposal], candidates: list[Proposal]) -> list[Proposal]:
        while candidates:
            trial = self._attempt([*kept, *candidates])
            if not trial.failure:
                break
            blamed = {it: trial.blamed[it] for it in candidates if it in trial.blamed}
            if not blamed and not self._is_plain_proven:
                self._trials.trust(self._plain())
                continue
            if not blamed and len(candidates) > 1:
                half = len(candidates) // 2
                return self._settle(self._settle(kept, candidates[:half]), candidates[half:])
            blamed = blamed or {candidates[0]: f"it was taken back: {trial.failure.reason}"}
            self.refused |= {it: reason for it, reason in blamed.items() if not it.fallback}
            candidates = list(
                filter(None, (it.fallback if it in blamed else it for it in candidates))
            )
        return [*kept, *candidates]

    def _attempt(self, chosen: list[Proposal]) -> Trial:
        return self._trials.attempt(chosen, self._python)

    def _plain(self) -> Trial:
        trial = self._attempt([])
        if trial.failure:
            raise Hopeless(trial.failure)
        self._is_plain_proven = True
        return trial
