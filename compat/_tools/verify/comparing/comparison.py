"""The listener of `compat verify`: match each event with its recorded one, up to a difference."""

import functools
import os
import shlex
from pathlib import Path

from compat._tools.errors import ToolError
from compat._tools.output import count
from compat._tools.verify.comparing import matching
from compat._tools.verify.comparing.drift import Drift
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.comparing.verdict import (
    Compared,
    Difference,
    DifferenceKind,
    LeafDifference,
    Outcome,
    Verdict,
)
from compat._tools.verify.options import Tolerance
from compat._tools.verify.recording.events import (
    Environment,
    Event,
    Kind,
    Leaf,
    Process,
    Reading,
    Role,
)
from compat._tools.verify.recording.storage import Baseline, Stored, path_for, paths_of_processes

_match = functools.lru_cache(maxsize=256)(matching.match)
_CAUSES = {
    Role.WEIGHT: "weights",
    Role.STATE: "state",
    Role.DATA: "data",
    Role.RANDOM: "random keys",
}


class Comparison:
    def __init__(self, path: Path, tolerance: Tolerance, limit: int | None) -> None:
        self._path, self._limit = path, limit
        # A bad file is refused before the program runs. Which process this is shows only later.
        self._baseline = Baseline(path if path.exists() else [*paths_of_processes(path), path][0])
        self._drift, self._compared = Drift(tolerance), Compared()
        self._calls = self._reached = 0
        """How many calls the program has made, and how far into the recording they have led."""
        self._difference: Difference | None = None
        self._position = 0
        """How many recorded calls precede the difference."""
        self._environment: dict[str, tuple[str, str]] = {}
        self._unmatched_streams: set[str] = set()

    def start(self, process: Process) -> None:
        own = path_for(self._path, process)
        if own != self._baseline.path and own.exists():
            self._baseline = Baseline(own)
        if (recorded := self._baseline.header.processes) != process.total:
            raise ToolError(
                f"{self._baseline.path}: the recording is of a run with {recorded} of JAX's "
                f"processes, and this one has {process.total}"
            )
        if own != self._baseline.path and process.total > 1:
            raise ToolError(f"{own}: the recording of this process is missing")

    def wants_call(self) -> bool:
        baseline = self._baseline
        is_cut_short = baseline.is_stopped or not baseline.is_whole
        return self._calls != self._limit and not (is_cut_short and self._calls >= baseline.calls)

    def see(self, event: Event) -> None:
        is_call = event.subject.kind is Kind.CALL
        self._calls += is_call
        stored = self._baseline.take(event.subject, event.number)
        if stored and is_call:
            self._reached = max(self._reached, stored.position + 1)
        if self._difference:
            return
        if stored is None:
            if is_call or (event.subject.kind is Kind.MODULE and self._baseline.is_whole):
                self._differ(
                    "missing call" if is_call else "module", event, "it is not in the recording"
                )
        elif is_call or not self._ends_early() or stored.position < self._calls:
            self._note_environment(stored.environment, event.environment)
            self._compare(self._baseline.read(stored), event)
        if self._difference:
            self._position = stored.position if stored else self._reached
            if is_call:  # The run may go on for hours, and pytest has taken `sys.stderr`.
                os.write(2, f"compat verify: call {self._calls} differs\n".encode())

    def _ends_early(self) -> bool:
        """Whether this run has reached `--calls`, where the recorded one went on."""
        return self._calls == self._limit and self._calls < self._baseline.calls

    def _note_environment(self, recorded: Environment, current: Environment) -> None:
        for name in recorded:
            if name in current and recorded[name] != current[name]:
                self._environment[name] = recorded[name], current[name]

    def _compare(self, recorded: Event, event: Event) -> None:
        is_call = event.subject.kind is Kind.CALL
        self._compared.calls += is_call
        self._compared.modules += not is_call
        inputs, lacking, streams = self._pairs(recorded.inputs, event.inputs)
        outputs, lacking_outputs, _ = self._pairs(recorded.outputs, event.outputs)
        self._unmatched_streams.update(leaf.names[0] for leaf in streams)
        if lacking:
            return self._differ("missing leaf", event, "its arguments have other leaves", lacking)
        if found := self._drift.judge_inputs(event, self._calls, inputs):
            paths = {leaf.path for leaf in found}
            roles = {pair.role for pair in inputs if pair.path in paths}
            causes = ", ".join(cause for role, cause in _CAUSES.items() if role in roles)
            if self._compared.calls == 1:
                causes = causes.replace("weights", "initial weights")
            return self._differ("inputs", event, f"the inputs already differed ({causes})", found)
        if lacking_outputs:
            return self._differ("missing leaf", event, "it ends with other leaves", lacking_outputs)
        found = self._drift.judge_outputs(event, self._calls, inputs, outputs)
        if found and streams:
            message = "the inputs already differed (random keys), and so do the outputs"
            found = [*_one_sided(streams, recorded.inputs), *found]
            self._differ("inputs", event, message, found)
        elif found and is_call:
            self._differ("outputs", event, "the same inputs gave another output", found)
        elif found:
            self._differ("module", event, "it ends in another state", found)

    def _pairs(
        self, recorded: Reading, current: Reading
    ) -> tuple[list[Pair], list[LeafDifference], list[Leaf]]:
        """Also the leaves that one run lacks, and the random ones among those."""
        matched = _match(tuple(recorded), tuple(current))
        pairs = [
            Pair(path, old, new, recorded[old], current[new])
            for path, old, new in matched.pairs
            if recorded[old] and current[new]
        ]
        self._compared.arrays += len(pairs)
        self._compared.identical += sum(pair.is_identical for pair in pairs)
        return pairs, _one_sided([*matched.missing, *matched.added], recorded), matched.random

    def _differ(
        self,
        kind: DifferenceKind,
        event: Event | Stored,
        message: str,
        leaves: list[LeafDifference] | None = None,
    ) -> None:
        call = event.position + 1 if isinstance(event, Stored) else self._calls
        file, _, line = event.place.rpartition(":")
        self._difference = Difference(
            kind,
            message,
            event.subject.name,
            event.number,
            call if event.subject.kind is Kind.CALL else None,
            file,
            int(line),
            leaves or [],
        )

    def verdict(self, failure: str | None, *, is_stopped: bool) -> Verdict:
        self._note_missing(has_ended=not (failure or is_stopped))
        self._compared.recorded_calls = self._baseline.calls
        return Verdict(
            self._outcome(failure),
            self._compared,
            self._difference,
            self._drift.rounding,
            self._environment,
            self._notes(is_stopped and not failure),
        )

    def _note_missing(self, *, has_ended: bool) -> None:
        """A call that was skipped comes before the differences that it led to."""
        horizon = self._baseline.calls if has_ended else self._reached
        if self._difference:  # A call in the place of another is the missing one renamed.
            horizon = min(horizon, self._position + (self._difference.kind == "missing call"))
        left = self._baseline.left()
        calls = [s for s in left if s.subject.kind is Kind.CALL and s.position < horizon]
        modules = [s for s in left if s.subject.kind is Kind.MODULE]
        if calls:
            message = "it is in the recording, and this run did not make it"
            if (other := self._difference) and other.kind == "missing call":
                message += f", but called {other.subject}"
            self._differ("missing call", calls[0], message)
        elif modules and has_ended and not self._difference:
            self._differ("module", modules[0], "it is in the recording, and this run has none")

    def _outcome(self, failure: str | None) -> Outcome:
        if failure or not (self._difference or self._compared.arrays):
            return "failed"
        return "different" if self._difference else "rounding" if self._drift.rounding else "same"

    def _notes(self, is_stopped: bool) -> list[str]:
        notes = []
        if self._difference:
            notes.append(f"The recording is of: {shlex.join(self._baseline.header.command)}")
        if not self._baseline.is_whole:
            notes.append("The recorded run did not finish, so only its whole calls count.")
        if not self._baseline.calls:
            notes.append("The recording has no transformed call, so no result was compared.")
        if is_stopped:
            notes.append(f"The program was stopped after {count(self._calls, 'call')}.")
        if streams := sorted(self._unmatched_streams):
            notes.append(
                f"Not compared, since only one run has them: {count(len(streams), 'array')} of "
                f"random streams, such as {streams[0]}."
            )
        if noisy := sorted(self._drift.noisy_weights):
            notes.append(
                f"Free to drift, since their gradient is only rounding and the optimizer scales it "
                f"up: {count(len(noisy), 'weight')}, such as {noisy[0]}."
            )
        return notes


def _one_sided(leaves: list[Leaf], recorded: Reading) -> list[LeafDifference]:
    return [
        LeafDifference(leaf.names[0], "only in the recording" if leaf in recorded else "only now")
        for leaf in leaves
    ]
