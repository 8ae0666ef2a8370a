"""The listener of `compat verify`: match each event with its recorded one."""

import math
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from compat._tools.errors import ToolError
from compat._tools.output import count
from compat._tools.verify.comparing import differences
from compat._tools.verify.comparing.differences import Finding
from compat._tools.verify.comparing.matching import Paired, pair_up
from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.comparing.verdict import (
    Compared,
    Difference,
    Outcome,
    Verdict,
)
from compat._tools.verify.options import Tolerance
from compat._tools.verify.recording.events import (
    ARITHMETIC,
    Environment,
    Event,
    Kind,
    Process,
    Reading,
    Subject,
)
from compat._tools.verify.recording.storage import Baseline, Stored, path_for, paths_of_processes
from compat._tools.verify.twins.shadows import Shadows

if TYPE_CHECKING:
    from compat._tools.verify.comparing.judge import Ruling

_LAMBDA = "<lambda>"
_UNRECORDED = "it is not in the recording"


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
        self._parting = ""
        """Says where rounding has led the runs apart. Nothing is compared from there on."""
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
        if not self._parting and (stored := self._counterpart(subject, inputs)):
            recorded = self.baseline.read(stored)
            paired = pair_up(recorded.inputs, inputs)
            ruling = self._judge.rule(subject, paired.pairs, is_input=True)
            self._started[subject] = _Started(stored, recorded, paired, ruling)
            if ruling.parted_by and not ruling.faults:
                self._parting = (
                    f"Rounding changed the integers in {ruling.parted_by}, and the host gave other "
                    f"data to {subject.name} in call {self._calls + 1}. To check the run up to "
                    f"there, pass --calls {self._calls}."
                )

    def _counterpart(self, subject: Subject, inputs: Reading) -> Stored | None:
        """A lambda may have moved or been named, and `score` may now only call `_score`."""
        own = self.baseline.next_for(subject)
        if own and (not subject.name.endswith(_LAMBDA) or self._fits(own, inputs)):
            return own
        if following := self.baseline.next_call():
            old, new = (
                it.name.rpartition(".")[2].strip("_") for it in (following.subject, subject)
            )
            if old in (_LAMBDA, new, new.removesuffix("_inner")) and self._fits(following, inputs):
                return following
        return own

    def _fits(self, stored: Stored, inputs: Reading) -> bool:
        """Whether the call has all the arguments of that one."""
        paired = pair_up(self.baseline.read(stored).inputs, inputs)
        return not differences.one_sided(paired._replace(added=[]))

    def see(self, event: Event) -> None:
        self._calls += event.subject.kind is Kind.CALL
        if self._parting:
            return None
        if event.subject.kind is not Kind.CALL:
            return self._see_module(event)
        if not (started := self._started.pop(event.subject, None)):
            return self._differ(event, self._reached, Finding("missing call", _UNRECORDED))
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
        streams = differences.one_sided(started.inputs, random=True)
        self._unmatched_streams.update(leaf.path for leaf in streams)
        is_first = self._compared.calls == 1
        inputs, faults = started.inputs, started.ruling.faults
        if not ruling.faults:
            inputs, faults = differences.without_overwritten(inputs, faults, outputs)
        if found := (
            differences.in_inputs(inputs, faults, is_first=is_first)
            or differences.in_outputs(started.inputs, outputs, ruling.faults)
            or self._coarser(event, ruling)
        ):
            self._differ(event, started.stored.position, found)
            self._judge.blame([*started.ruling.faults, *outputs.pairs])
        elif started.ruling.unknown or ruling.unknown:
            self._unknown[event.subject.name] = None
        else:
            self._account.add_call(event, self._calls, started.ruling, ruling)

    def _see_module(self, event: Event) -> None:
        if not (stored := self.baseline.next_for(event.subject, event.number)):
            if event.subject.kind is Kind.MODULE and self.baseline.is_whole:
                self._differ(event, self._reached, Finding("module", _UNRECORDED))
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
        if found := differences.in_module(state, ruling.faults) or self._coarser(event, ruling):
            self._differ(event, stored.position, found)
        elif ruling.unknown:
            self._unknown[event.subject.name] = None
        else:
            self._account.add_module(event, self._calls, ruling)

    def _coarser(self, event: Event, ruling: "Ruling") -> Finding | None:
        """Twins would excuse a type that has slipped in, since they round as this run does."""
        then, now = (it.get(ARITHMETIC) for it in (self.baseline.environment, event.environment))
        is_coarser = then and now and int(now) < int(then)
        if not (is_coarser and ruling.allowed) or self._tolerance or self._found:
            return None
        return Finding("outputs", f"the program computes in {now} bits, and did in {then} or more")

    def _ends_early(self) -> bool:
        """Whether this run has reached `--calls`, where the recorded one went on."""
        return self._calls == self._limit and self._calls < self.baseline.calls

    def _count(self, pairs: list[Pair]) -> None:
        self._compared.arrays += len(pairs)
        self._compared.identical += sum(pair.is_identical for pair in pairs)

    def _note_environment(self, recorded: Environment, current: Environment) -> None:
        for name in recorded:
            if name in current and recorded[name] != current[name] and name != ARITHMETIC:
                self._environment[name] = recorded[name], current[name]

    def _differ(self, event: Event, position: int, finding: Finding) -> None:
        is_call = event.subject.kind is Kind.CALL
        if is_call and not self._found:  # The run may go on for hours; pytest has `sys.stderr`.
            os.write(2, f"compat verify: call {self._calls} differs\n".encode())
        self._found.setdefault(event.subject, _Found(position, finding.at(event, self._calls)))

    def verdict(self, failure: str | None, *, is_stopped: bool) -> Verdict:
        found = self._differences(has_ended=not (failure or is_stopped or self._parting))
        self._compared.recorded_calls = self.baseline.calls
        account = self._account if self._has_started else None
        ratio = self._judge.largest_ratio if account else 0.0
        return Verdict(
            self._outcome(failure, found),
            self._compared,
            found[0] if found else None,
            found[1:],
            list(account.functions.values()) if account else [],
            ratio if math.isfinite(ratio) else None,
            account.rounding if account else None,
            self._environment,
            self._notes(bool(found), is_stopped and not failure),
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
                missing = Finding("missing call", message).at(stored, stored.position + 1)
                at = next((i for i, it in enumerate(found) if it.position > stored.position), None)
                found.insert(len(found) if at is None else at, _Found(stored.position, missing))
        modules = [stored for stored in left if stored.subject.kind is Kind.MODULE]
        if modules and has_ended and not found:
            message = "it is in the recording, and this run has none"
            return [Finding("module", message).at(modules[0], 0)]
        return [each.difference for each in found]

    def _outcome(self, failure: str | None, found: list[Difference]) -> Outcome:
        if failure or not (found or self._compared.arrays):
            return "failed"
        if found:
            return "different"
        if self._unknown or self._account.blind or self._parting:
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
            f"Rounding alone changes {name} too much from the start. To check it, give it fewer "
            "steps to take, or more exact arithmetic."
            for name in self._account.blind
        ]
        if self._parting:
            notes.append(self._parting)
        if self._unknown:
            notes.append(
                f"The numbers of {', '.join(self._unknown)} differ. Their rounding could not be "
                f"measured, since {'; '.join(sorted(self.shadows.obstacles))}. Say what to allow "
                "with --rtol."
            )
        if noisy := self._account.noisy_leaves:
            notes.append(f"Not checked, since they hold nothing but rounding: {_some(noisy)}.")
        if from_host := self._judge.from_host:
            notes.append(
                f"Inputs from the host that passed, since earlier results were as far off: "
                f"{_some(from_host)}."
            )
        return notes


def _some(paths: set[str]) -> str:
    return f"{count(len(paths), 'array')}, such as {min(paths)}" if len(paths) > 1 else min(paths)
