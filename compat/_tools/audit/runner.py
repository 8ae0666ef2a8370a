"""Run the program under watch, and report."""

import contextlib
import importlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from compat._tools.api_names import ALL_TRANSFORMS
from compat._tools.atomic import require_writable
from compat._tools.audit.journal import Journal
from compat._tools.errors import ToolError
from compat._tools.findings.report import MODES, ModeName, Report, is_report, to_json, write_report
from compat._tools.output import count, say
from compat._tools.running import frames
from compat._tools.running.ending import Ending
from compat._tools.running.mode_flags import make_default
from compat._tools.running.patching import observe_from_import
from compat._tools.running.program import UserProgram
from compat._tools.running.stdio import lent_streams

HEARTBEAT_SECONDS = 30.0


def audit(
    program: UserProgram,
    output: Path | None,
    style: str | None,
    require: ModeName | None,
    when_watching: Callable[[], None] = lambda: None,
) -> int:
    """Returns the exit status. Without a style, no report is printed."""
    root, journal = Path.cwd().resolve(), Journal()
    output = output and output.absolute()  # the program may change the working directory
    if output:
        require_writable(output, "audit", is_report)
    program.prepare()
    journal.files.update(_main_files(program))
    make_default("legacy")
    running = contextlib.ExitStack()
    _watch_from_import(journal, running, when_watching)
    say(f"compat audit: running {' '.join(program.command)} in legacy mode", sys.stderr)
    started, preloaded = time.time(), frames.loaded_files()

    def conclude(failure: str | None) -> int:
        running.close()
        journal.files |= frames.loaded_files() - preloaded
        report = _report(journal, program, root, started, completed=failure is None)
        try:
            if style:
                _show(report, style)
        finally:  # The run may have taken hours, so a closed pipe must not lose it.
            if output:
                _write(report, output)
        if failure:
            raise ToolError(failure)
        return _verdict(report, require)

    ending = Ending(conclude)
    ending.catch_exit()
    if require:
        ending.refuse_exec()
    with running:
        running.enter_context(lent_streams(hide_output=style == "json"))
        running.enter_context(_heartbeat(journal))
        return ending.after(program.run())


def _write(report: Report, output: Path) -> None:
    try:
        require_writable(output, "audit", is_report)
    except ToolError as error:  # The program has made a file of that name.
        spare = output.with_name(f"{output.stem}-{uuid.uuid4().hex[:8]}{output.suffix}")
        write_report(report, spare)
        raise ToolError(f"{error}; the audit is in {spare}") from error
    write_report(report, output)


def _verdict(report: Report, require: ModeName | None) -> int:
    wider = [s for s in report.sites if require and MODES.index(s.needs) > MODES.index(require)]
    if wider:
        say(f"--require {require} is not met by {count(len(wider), 'site')}", sys.stderr)
    return int(bool(wider))


def _main_files(program: UserProgram) -> list[str]:
    """What runs as `__main__`. It may be in no module by the end."""
    stems = [program.target]
    if program.is_module:
        stems = [os.path.join(folder, *program.target.split(".")) for folder in sys.path]
    names = (name for s in stems for name in (f"{s}.py", os.path.join(s, "__main__.py")))
    candidates = list(names) if program.is_module else [*stems, *list(names)[1:]]
    found = [os.path.realpath(name) for name in candidates if os.path.isfile(name)][:1]
    return list(filter(frames.is_users, found))


def _watch_from_import(
    journal: Journal, running: contextlib.ExitStack, then: Callable[[], None]
) -> None:
    def install() -> None:
        importlib.import_module("compat._tools.audit.watchers.installing").install(journal, running)
        then()

    observe_from_import(install)


@contextlib.contextmanager
def _heartbeat(journal: Journal) -> Iterator[None]:
    done, stderr = threading.Event(), os.dup(2)  # pytest captures the original

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            counts = [
                c.count for (_, name), c in list(journal.calls.items()) if name in ALL_TRANSFORMS
            ]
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
    journal: Journal, program: UserProgram, root: Path, started: float, *, completed: bool
) -> Report:
    from compat._tools.audit.reporting.assembly import Assembly
    from compat._tools.audit.reporting.source_changes import with_source_changes

    assembly = Assembly(journal, root, started)
    for file in assembly.files.values():
        if file.problem:
            say(
                f"warning: {file.name}: {file.problem}, so its sites are not all listed", sys.stderr
            )
    return with_source_changes(assembly.build(program.command, completed=completed))


def _show(report: Report, style: str) -> None:
    from compat._tools.audit.reporting import rendering

    if style == "json":
        say(to_json(report).removesuffix("\n"), sys.stdout)
    elif style == "github":
        rendering.print_github(report)
    else:
        rendering.print_text(report)
