"""The listener of `compat verify`: match each event with its recorded one."""

import math
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from compat._tools.errors import ToolError
from compat._tools.output import count
from compat._tools.verify.comparing import wording
from compat._tools.verify.comparing.matching import Paired, pair_up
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
    Subject,
)
from compat._tools.verify.recording.storage import Baseline, Stored, path_for, paths_of_processes
from compat._tools.verify.twins.shadows import Shadows

if TYPE_CHECKING:
    from compat._tools.verify.comparing.judge import Ruling

_CAUSES = {
    Role.WEIGHT: "weights",
    Role.STATE: "state",
    Role.DATA: "data",
    Role.RANDOM: "random keys",
}


class _Started(NamedTuple):
    """A call whose inputs are judged."""

    stored: Stored
    recorded: Event
    inputs: Paired
    ruling: "Ruling"


class _Found(NamedTuple):
    position: int
    """How many recorded calls precede it."""
    difference: Difference


class Comparison:
    def __init__(self, path: Path, tolerance: Tolerance | None, limit: int | None) -> None:
        self._path, self._tolerance, self._limit = path, tolerance, limit
        # A bad file is refused before the program runs. Which process this is shows only later.
        self.baseline = Baseline(path if path.exists() else [*paths_of_processes(path), path][0])
        self.shadows, self._compared = Shadows(), Compared()
        self._calls = self._reached = 0
        """How many calls the program has made, and how far into the recording they have led."""
        self._started: dict[Subject, _Started] = {}
        self._found: dict[Subject, _Found] = {}
        """The first difference of each function, and of each class."""
        self._unknown: dict[str, None] = {}
        self._environment: dict[str, tuple[str, str]] = {}
        self._unmatched_streams: set[str] = set()
        self._has_started = False

    def start(self, process: Process) -> None:
        from compat._tools.verify.comparing.judge import Judge  # which imports JAX
        from compat._tools.verify.comparing.sensitivity import Account

        self._judge, self._account = Judge(self._tolerance, self.shadows), Account()
        self._has_started = True
        own = path_for(self._path, process)
        if own != self.baseline.path and own.exists():
            self.baseline = Baseline(own)
        if (recorded := self.baseline.header.processes) != process.total:
            raise ToolError(
                f"{self.baseline.path}: the recording is of a run with {recorded} of JAX's "
                f"processes, and this one has {process.total}"
            )
        if own != self.baseline.path and process.total > 1:
            raise ToolError(f"{own}: the recording of this process is missing")

    def wants_call(self) -> bool:
        baseline = self.baseline
        is_cut_short = baseline.is_stopped or not baseline.is_whole
        return self._calls != self._limit and not (is_cut_short and self._calls >= baseline.calls)

    def expect(self, subject: Subject, inputs: Reading) -> None:
        self._started.pop(subject, None)
        if stored := self.baseline.next_for(subject):
            recorded = self.baseline.read(stored)
            paired = pair_up(recorded.inputs, inputs)
            ruling = self._judge.rule(subject, paired.pairs, is_input=True)
            self._started[subject] = _Started(stored, recorded, paired, ruling)

    def see(self, event: Event) -> None:
        if event.subject.kind is not Kind.CALL:
            return self._see_module(event)
        self._calls += 1
        if not (started := self._started.pop(event.subject, None)):
            return self._differ("missing call", event, self._reached, "it is not in the recording")
        self.baseline.take(started.stored)
        self._reached = max(self._reached, started.stored.position + 1)
        self._note_environment(started.stored.environment, event.environment)
        self._see_call(event, started)

    def _see_call(self, event: Event, started: _Started) -> None:
        outputs = pair_up(started.recorded.outputs, event.outputs)
        ruling = self._judge.rule(event.subject, outputs.pairs, is_input=False)
        if event.subject in self._found or started.ruling.dependent or ruling.dependent:
            return self._judge.blame(outputs.pairs)
        self._compared.calls += 1
        self._count([*started.inputs.pairs, *outputs.pairs])
        if found := self._difference_in(started, outputs, ruling):
            kind, message, leaves = found
            self._differ(kind, event, started.stored.position, message, leaves)
            self._judge.blame([*started.ruling.faults, *outputs.pairs])
        elif started.ruling.unknown or ruling.unknown:
            self._unknown[event.subject.name] = None
        else:
            self._account.add_call(event, self._calls, started.ruling, ruling)

    def _difference_in(
        self, started: _Started, outputs: Paired, ruling: "Ruling"
    ) -> tuple[DifferenceKind, str, list[LeafDifference]] | None:
        inputs, streams = started.inputs, _one_sided(started.inputs, random=True)
        self._unmatched_streams.update(leaf.path for leaf in streams)
        if lacking := _one_sided(inputs):
            return "missing leaf", "its arguments have other leaves", lacking
        if faults := started.ruling.faults:
            roles = {pair.leaf.role for pair in faults}
            causes = ", ".join(cause for role, cause in _CAUSES.items() if role in roles)
            if self._compared.calls == 1:
                causes = causes.replace("weights", "initial weights")
            return "inputs", f"the inputs already differed ({causes})", _described(faults, [])
        if lacking := _one_sided(outputs):
            return "missing leaf", "it ends with other leaves", lacking
        if not (found := _described(ruling.faults, inputs.pairs)):
            return None
        if streams:
            message = "the inputs already differed (random keys), and so do the outputs"
            return "inputs", message, [*streams, *found]
        return "outputs", "the same inputs gave another output", found

    def _see_module(self, event: Event) -> None:
        if not (stored := self.baseline.next_for(event.subject, event.number)):
            if event.subject.kind is Kind.MODULE and self.baseline.is_whole:
                self._differ("module", event, self._reached, "it is not in the recording")
            return
        state = pair_up(self.baseline.read(stored).outputs, event.outputs)
        self.baseline.take(stored)
        if self._ends_early() and stored.position >= self._calls:
            return
        self._note_environment(stored.environment, event.environment)
        ruling = self._judge.rule(event.subject, state.pairs, is_input=False)
        if ruling.dependent:
            return
        self._compared.modules += 1
        self._count(state.pairs)
        if lacking := _one_sided(state):
            self._differ(
                "missing leaf", event, stored.position, "it ends with other leaves", lacking
            )
        elif found := _described(ruling.faults, []):
            self._differ("module", event, stored.position, "it ends in another state", found)
        elif ruling.unknown:
            self._unknown[event.subject.name] = None
        else:
            self._account.add_rounding(self._calls, ruling.allowed)

    def _ends_early(self) -> bool:
        """Whether this run has reached `--calls`, where the recorded one went on."""
        return self._calls == self._limit and self._calls < self.baseline.calls

    def _count(self, pairs: list[Pair]) -> None:
        self._compared.arrays += len(pairs)
        self._compared.identical += sum(pair.is_identical for pair in pairs)

    def _note_environment(self, recorded: Environment, current: Environment) -> None:
        for name in recorded:
            if name in current and recorded[name] != current[name]:
                self._environment[name] = recorded[name], current[name]

    def _differ(
        self,
        kind: DifferenceKind,
        event: Event,
        position: int,
        message: str,
        leaves: list[LeafDifference] | None = None,
    ) -> None:
        is_call = event.subject.kind is Kind.CALL
        if is_call and not self._found:  # The run may go on for hours; pytest has `sys.stderr`.
            os.write(2, f"compat verify: call {self._calls} differs\n".encode())
        difference = _difference(kind, event, self._calls, message, leaves or [])
        self._found.setdefault(event.subject, _Found(position, difference))

    def verdict(self, failure: str | None, *, is_stopped: bool) -> Verdict:
        differences = self._differences(has_ended=not (failure or is_stopped))
        self._compared.recorded_calls = self.baseline.calls
        account = self._account if self._has_started else None
        ratio = self._judge.largest_ratio if account else 0.0
        return Verdict(
            self._outcome(failure, differences),
            self._compared,
            differences[0] if differences else None,
            differences[1:],
            list(account.functions.values()) if account else [],
            ratio if math.isfinite(ratio) else None,
            account.rounding if account else None,
            self._environment,
            self._notes(bool(differences), is_stopped and not failure),
        )

    def _differences(self, *, has_ended: bool) -> list[Difference]:
        """A call that was skipped comes before the differences that it led to."""
        found, left = list(self._found.values()), self.baseline.left()
        horizon = self.baseline.calls if has_ended else self._reached
        for stored in left:
            if stored.subject.kind is Kind.CALL and stored.position < horizon:
                message = "it is in the recording, and this run did not make it"
                for other in found:  # A call in the place of another is the missing one renamed.
                    if (other.position, other.difference.kind) == (stored.position, "missing call"):
                        message += f", but called {other.difference.subject}"
                        found.remove(other)
                        break
                missing = _difference("missing call", stored, stored.position + 1, message, [])
                at = next((i for i, it in enumerate(found) if it.position > stored.position), None)
                found.insert(len(found) if at is None else at, _Found(stored.position, missing))
        modules = [stored for stored in left if stored.subject.kind is Kind.MODULE]
        if modules and has_ended and not found:
            message = "it is in the recording, and this run has none"
            return [_difference("module", modules[0], 0, message, [])]
        return [each.difference for each in found]

    def _outcome(self, failure: str | None, differences: list[Difference]) -> Outcome:
        if failure or not (differences or self._compared.arrays):
            return "failed"
        if differences:
            return "different"
        if self._unknown or self._account.blind:
            return "unknown"
        return "rounding" if self._account.rounding else "same"

    def _notes(self, differs: bool, is_stopped: bool) -> list[str]:
        notes = self._notes_on_noise() if self._has_started else []
        if differs:
            notes.append(f"The recording is of: {shlex.join(self.baseline.header.command)}")
        if not self.baseline.is_whole:
            notes.append("The recorded run did not finish, so only its whole calls count.")
        if not self.baseline.calls:
            notes.append("The recording has no transformed call, so no result was compared.")
        if is_stopped:
            notes.append(f"The program was stopped after {count(self._calls, 'call')}.")
        if streams := self._unmatched_streams:
            notes.append(f"Not compared, since only one run has these streams: {_some(streams)}.")
        return notes

    def _notes_on_noise(self) -> list[str]:
        notes = [
            f"Rounding alone changes the first result of {function.subject} too much. To check "
            "it, give it fewer steps to take, or more exact arithmetic."
            for function in self._account.blind
        ]
        if self._unknown:
            notes.append(
                f"The numbers of {', '.join(self._unknown)} differ. Their rounding could not be "
                f"measured, since {'; '.join(sorted(self.shadows.obstacles))}. Say what to allow "
                "with --rtol."
            )
        if noisy := self._account.noisy_leaves:
            notes.append(f"Nothing but rounding from the start, and so unchecked: {_some(noisy)}.")
        if from_host := self._judge.from_host:
            notes.append(f"From the host, and drifting with no jump: {_some(from_host)}.")
        return notes


def _some(paths: set[str]) -> str:
    return f"{count(len(paths), 'array')}, such as {min(paths)}" if len(paths) > 1 else min(paths)


def _difference(
    kind: DifferenceKind,
    event: Event | Stored,
    call: int,
    message: str,
    leaves: list[LeafDifference],
) -> Difference:
    file, _, line = event.place.rpartition(":")
    number = call if event.subject.kind is Kind.CALL else None
    return Difference(
        kind, message, event.subject.name, event.number, number, file, int(line), leaves
    )


def _described(faults: list[Pair], inputs: list[Pair]) -> list[LeafDifference]:
    """The weights first, and the largest of them."""
    before = {(pair.leaf.path, pair.leaf.old.shape): pair for pair in inputs} if faults else {}
    return [
        LeafDifference(
            pair.leaf.path,
            wording.of_difference(pair, before.get((pair.leaf.path, pair.leaf.old.shape))),
            pair.relative_gap if pair.leaf.is_alike else None,
        )
        for pair in sorted(
            faults, key=lambda it: (it.leaf.role is not Role.WEIGHT, -it.relative_gap)
        )
    ]


def _one_sided(paired: Paired, *, random: bool = False) -> list[LeafDifference]:
    """Which layers keep a stream differs by release. If that matters, so do the outputs."""
    sides: dict[str, list[Leaf]] = {
        "only in the recording": paired.missing,
        "only now": paired.added,
    }
    return [
        LeafDifference(leaf.names[0], side)
        for side, leaves in sides.items()
        for leaf in leaves
        if (leaf.role is Role.RANDOM) == random
    ]
