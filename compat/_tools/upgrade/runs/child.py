"""The process of one run: `python -m compat._tools.upgrade.runs.child JOB`."""

import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from compat._tools.audit.runner import audit
from compat._tools.errors import ToolError
from compat._tools.output import fail
from compat._tools.running.program import UserProgram
from compat._tools.upgrade.runs import overlay
from compat._tools.upgrade.runs.job import Job, Probed
from compat._tools.upgrade.runs.probes import Probes
from compat._tools.verify.options import Run
from compat._tools.verify.runner import record, verify


def main(job: Job) -> int:
    probed, probes, process, exit_now = Probed(), Probes(), os.getpid(), os._exit
    overlay.install(job.contents, probed.loaded, probes.instrument if job.is_probed else None)

    def answer(status: int) -> int:
        if os.getpid() == process:  # and not in a fork of the program
            probes.add_to(probed)
            Path(job.probes).write_bytes(msgspec.msgpack.encode(probed))
        return status

    def answer_and_exit(status: int) -> NoReturn:
        exit_now(answer(status))

    os._exit = answer_and_exit
    try:
        return answer(_run(job))
    except ToolError as error:
        return fail(error)


def _run(job: Job) -> int:
    program, result = UserProgram(job.target, job.arguments, job.is_module), Path(job.result)
    run = Run(program, job.mode, job.calls)
    if job.command == "record":
        return record(run, Path(job.recording))
    if job.command == "audit":
        return audit(program, result, None, None, lambda: _limit(job.calls))
    return verify(
        run, Path(job.recording), None, lambda it: result.write_bytes(msgspec.json.encode(it))
    )


def _limit(calls: int | None) -> None:
    if calls:
        importlib.import_module("compat._tools.upgrade.runs.limit").install(calls)


def _end_with_the_command(folder: Path) -> None:
    """Its end, also by a kill, closes the pipe on stdin. The program gets an empty stdin."""
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait(exit_now: Callable[[int], object]) -> None:
        if not os.read(pipe, 1):  # The script behind `--python` has not passed the pipe on.
            return
        os.read(pipe, 1)
        shutil.rmtree(folder, ignore_errors=True)
        exit_now(1)

    threading.Thread(target=wait, args=[os._exit], daemon=True).start()


if __name__ == "__main__":
    _end_with_the_command(Path(sys.argv[1]).parents[1])
    sys.exit(main(msgspec.msgpack.decode(Path(sys.argv[1]).read_bytes(), type=Job)))
