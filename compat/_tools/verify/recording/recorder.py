"""The listener of `compat record`."""

from pathlib import Path

from rich.filesize import decimal

from compat._tools.output import count
from compat._tools.verify.options import Run
from compat._tools.verify.recording.events import Event, Kind, Process, Reading, Subject
from compat._tools.verify.recording.storage import Header, Writer, path_for


class Recorder:
    def __init__(self, path: Path, run: Run) -> None:
        self._path, self._run, self._process = path, run, Process()
        self._writer: Writer | None = None
        self._calls = self._modules = 0

    def start(self, process: Process) -> None:
        self._process = process

    def wants_call(self) -> bool:
        return self._calls != self._run.calls

    def expect(self, subject: Subject, inputs: Reading) -> None:
        pass

    def see(self, event: Event) -> None:
        if self._writer is None:  # No sooner, so that a run that fails at once costs no recording.
            header = Header(self._run.program.command, self._process.total)
            self._writer = Writer(path_for(self._path, self._process), header)
        self._writer.add(event)
        self._calls += event.subject.kind is Kind.CALL
        self._modules += event.subject.kind is not Kind.CALL

    def finish(self, *, has_failed: bool, is_stopped: bool) -> str | None:
        """Says what was written, if anything was."""
        if (writer := self._writer) is None:
            return None
        if not has_failed:
            writer.finish(is_stopped=is_stopped)
        what = f"{count(self._calls, 'call')} and {count(self._modules, 'module')}"
        how = ", and stopped the program" if is_stopped and not has_failed else ""
        return f"wrote {what} to {writer.path.name} ({decimal(writer.size)}){how}"
