"""Start each run, show that it goes on, and read what it found. Runs are remembered."""

import datetime
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

import compat
from compat._tools.errors import ToolError
from compat._tools.findings.report import ModeName, content_hash
from compat._tools.output import say
from compat._tools.running.program import UserProgram
from compat._tools.upgrade.runs.job import Command, Job, Probed

HEARTBEAT_SECONDS = 30
_CHILD = "compat._tools.upgrade.runs.child"
_SHOWN_LINES = 20
_EXCEPTION = re.compile(r"(?m)^Traceback .*\n(?: .*\n)+(\S.*(?:(?<=:)\n.*)?)")


Printed = tuple[str, str]
"""On stdout and on stderr."""


class Ran(NamedTuple):
    status: int
    folder: Path
    probed: Probed

    @property
    def result(self) -> Path:
        """The audit, or the verdict."""
        return self.folder / "result"

    @property
    def recording(self) -> Path:
        return self.folder / "recording"

    def unloaded(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.realpath(name) not in self.probed.loaded]

    def stream(self, name: str) -> str:
        return (self.folder / name).read_text(errors="replace")

    @property
    def printed(self) -> Printed:
        """By the program."""
        return self.stream("stdout"), re.sub(r"(?m)^compat \w+: .*\n", "", self.stream("stderr"))

    @property
    def last_lines(self) -> str:
        """pytest tells of a failure on stdout."""
        streams = (self.stream(name).splitlines() for name in ("stdout", "stderr"))
        return "\n".join(f"  | {line}" for lines in streams for line in lines[-_SHOWN_LINES:])

    @property
    def cause(self) -> str:
        """Of a failure, in one line."""
        errors = self.stream("stderr")
        found = _EXCEPTION.findall(errors) or re.findall(r"(?m)^error: (.*)", errors)
        return (
            " ".join(found[-1].split()) if found else f"the process ended with status {self.status}"
        )


class Runs:
    def __init__(self, program: UserProgram, calls: int | None, folder: Path) -> None:
        self._program, self._calls, self._folder = program, calls, folder
        self._done: dict[object, Ran] = {}

    def run(
        self,
        title: str,
        command: Command,
        contents: Mapping[str, bytes],
        *,
        mode: ModeName = "legacy",
        python: str = sys.executable,
        against: Ran | None = None,
        after: object = None,
    ) -> Ran:
        """`contents` has the files that are not to be as on disk. Another `after` repeats a run."""
        hashes = frozenset((name, content_hash(content)) for name, content in contents.items())
        key = command, hashes, mode, python, against and against.folder, after
        if key not in self._done:
            folder = self._folder / str(len(self._done) + 1)
            folder.mkdir()
            ran = Ran(0, folder, Probed())
            job = Job(
                command,
                self._program.target,
                self._program.arguments,
                self._program.is_module,
                mode,
                self._calls,
                {os.path.realpath(name): content for name, content in contents.items()},
                str((against or ran).recording),
                str(ran.result),
                str(folder / "probes"),
            )
            say(f"Run {folder.name}: {title}", sys.stderr)
            self._done[key] = _launch(python, job, ran)
        return self._done[key]


def _launch(python: str, job: Job, ran: Ran) -> Ran:
    (ran.folder / "job").write_bytes(msgspec.msgpack.encode(job))
    with (ran.folder / "stdout").open("wb") as out, (ran.folder / "stderr").open("wb") as errors:
        command = [python, "-m", _CHILD, str(ran.folder / "job")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=errors) as child:
            try:
                assert child.stdin is not None
                os.write(child.stdin.fileno(), b"\n")
                status = _wait(child)
            finally:
                child.kill()
                child.wait()
    if not os.path.exists(job.probes):
        return ran._replace(status=status or 1)
    return Ran(
        status, ran.folder, msgspec.msgpack.decode(Path(job.probes).read_bytes(), type=Probed)
    )


def _wait(child: "subprocess.Popen[bytes]") -> int:
    started = time.monotonic()
    while True:
        try:
            return child.wait(HEARTBEAT_SECONDS)
        except subprocess.TimeoutExpired:
            elapsed = datetime.timedelta(seconds=round(time.monotonic() - started))
            say(f"  still running after {elapsed}", sys.stderr)


def flax_of(python: str) -> str:
    """The release that it has. Raises ToolError unless it can make a run."""
    code = "import compat, flax.nnx; print(compat.__version__, flax.__version__)"
    try:
        answer = subprocess.run(
            [python, "-c", code], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise ToolError(f"--python {python}: {error.strerror}") from error
    ours, flax = ["", "", *answer.stdout.split()][-2:]
    if answer.returncode or ours != compat.__version__:
        cause = (
            "".join(answer.stderr.splitlines()[-1:])
            if answer.returncode
            else f"it has {ours or 'none'}"
        )
        raise ToolError(
            f"--python {python} needs Flax and nnx-compat {compat.__version__}: {cause}"
        )
    return flax
