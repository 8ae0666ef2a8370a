"""Run the program under watch, and report."""

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import compat
from compat._tools.api_names import TRANSFORMS
from compat._tools.audit import frames
from compat._tools.audit.journal import Journal
from compat._tools.errors import ToolError
from compat._tools.import_hook import NNX, after_nnx_import
from compat._tools.migrate.output import count, say
from compat._tools.mode_flags import make_default
from compat._tools.program import Program
from compat._tools.report import MODES, Mode, Report, to_json, write_report

HEARTBEAT_SECONDS = 30.0


def audit(program: Program, output: Path | None, style: str, require: Mode | None) -> int:
    """Returns the exit status."""
    root, journal, process = Path.cwd().resolve(), Journal(), os.getpid()
    output = output and output.absolute()  # the program may change the working directory
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        cause = "it is a folder" if output.is_dir() else "its folder is missing or read-only"
        raise ToolError(f"{output}: cannot write the audit: {cause}")
    program.prepare()
    journal.files.update(_main_files(program))
    if output and os.path.realpath(output) in journal.files:
        raise ToolError(f"{output}: the audit would overwrite the program")
    make_default("legacy")
    _watch_from_import(journal)
    say(f"compat audit: running {' '.join(program.command)} in legacy mode", sys.stderr)
    started, preloaded = time.time(), frames.loaded_files()
    with _own_streams(hide_output=style == "json"), _heartbeat(journal):
        status = program.run()
    if os.getpid() != process:  # a fork of the program
        return status
    journal.files |= frames.loaded_files() - preloaded
    report = _report(journal, program, root, started, completed=status == 0)
    _show(report, style)
    if output:
        write_report(report, output)
    if status:
        raise ToolError(f"the program exited with status {status}")
    wider = [s for s in report.sites if require and MODES.index(s.needs) > MODES.index(require)]
    if wider:
        say(f"--require {require} is not met by {count(len(wider), 'site')}", sys.stderr)
    return int(bool(wider))


def _main_files(program: Program) -> list[str]:
    """What runs as `__main__`. It may be in no module by the end."""
    stems = [program.target]
    if program.is_module:
        stems = [os.path.join(folder, *program.target.split(".")) for folder in sys.path]
    names = (name for s in stems for name in (f"{s}.py", os.path.join(s, "__main__.py")))
    candidates = list(names) if program.is_module else [*stems, *list(names)[1:]]
    found = [os.path.realpath(name) for name in candidates if os.path.isfile(name)][:1]
    return list(filter(frames.is_users, found))


def _watch_from_import(journal: Journal) -> None:
    def install() -> None:
        importlib.import_module("compat._tools.audit.watch").install(journal)

    load = vars(compat)["__getattr__"]

    def load_after_flax(name: str) -> Any:
        """The watchers cannot be imported from within an import of the core."""
        if name in dir(compat) and not name.startswith("set_graph_"):
            importlib.import_module(NNX)
        return vars(compat).get(name) or load(name)

    vars(compat)["__getattr__"] = load_after_flax
    after_nnx_import(install)


@contextlib.contextmanager
def _own_streams(*, hide_output: bool) -> Iterator[None]:
    """The report goes to our own stdout, whatever the program has done with it."""
    streams, saved = (sys.stdout, sys.stderr), os.dup(1)
    if hide_output:
        os.dup2(2, 1)
    try:
        yield
    finally:
        for stream in (sys.stdout, *streams):
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()
        os.dup2(saved, 1)
        os.close(saved)
        sys.stdout, sys.stderr = (
            os.fdopen(number, "w", closefd=False) if stream.closed else stream
            for number, stream in enumerate(streams, 1)
        )


@contextlib.contextmanager
def _heartbeat(journal: Journal) -> Iterator[None]:
    done, stderr = threading.Event(), os.dup(2)  # pytest captures the original

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            counts = [c.count for (_, name), c in list(journal.calls.items()) if name in TRANSFORMS]
            seen = f"{count(sum(counts), 'call')} at {count(sum(map(bool, counts)), 'site')}"
            os.write(stderr, f"compat audit: still watching, {seen} so far\n".encode())

    thread = threading.Thread(target=beat, name="compat audit", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(stderr)


def _report(
    journal: Journal, program: Program, root: Path, started: float, *, completed: bool
) -> Report:
    from compat._tools.audit.assembly import Assembly

    assembly = Assembly(journal, root, started)
    for file in assembly.files.values():
        if file.problem:
            say(
                f"warning: {file.name}: {file.problem}, so its sites are not all listed", sys.stderr
            )
    return assembly.build(program.command, completed=completed)


def _show(report: Report, style: str) -> None:
    from compat._tools.audit import rendering

    if style == "json":
        sys.stdout.write(to_json(report))
    elif style == "github":
        rendering.print_github(report)
    else:
        rendering.print_text(report)
    sys.stdout.flush()
