"""Run the program under a witness, for `record` or for `verify`."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from compat._core.function import Function
from compat._tools.atomic import require_writable
from compat._tools.errors import EXIT_ERROR, ToolError
from compat._tools.output import say, writing_to
from compat._tools.running import frames
from compat._tools.running.ending import Ending
from compat._tools.running.mode_flags import make_default
from compat._tools.running.patching import NNX, after_import, observe_from_import, patch
from compat._tools.running.stand_ins import stand_in
from compat._tools.running.stdio import lent_streams
from compat._tools.verify.comparing.comparison import Comparison
from compat._tools.verify.comparing.verdict import Verdict
from compat._tools.verify.options import Run, Tolerance
from compat._tools.verify.recording.events import Listener
from compat._tools.verify.recording.recorder import Recorder
from compat._tools.verify.recording.storage import is_recording

if TYPE_CHECKING:
    from compat._tools.verify.recording.witness import Witness

_OF_JAX = ("grad", "jit", "pmap", "value_and_grad", "vmap")
"""Programs call these on a `State`."""
_STATUSES = {"different": 1, "unknown": EXIT_ERROR}
_NOTHING = "the program gave no array to a transform or a module (child processes are not watched)"

Conclude = Callable[[str | None, bool], int]
"""From how the run failed, if it did, and whether we stopped it, to the exit status."""


def record(run: Run, output: Path) -> int:
    output = output.absolute()  # The program may change the working directory.
    require_writable(output, "recording", is_recording)
    recorder = Recorder(output, run)

    def conclude(failure: str | None, is_stopped: bool) -> int:
        if summary := recorder.finish(has_failed=bool(failure), is_stopped=is_stopped):
            say(f"compat record: {summary}", sys.stderr)
        elif output.exists():
            say(f"compat record: {output.name} is still the earlier recording", sys.stderr)
        if failure or not summary:
            raise ToolError(failure or f"nothing was recorded: {_NOTHING}")
        with writing_to(sys.stdout):  # The program's last lines may still wait there.
            return 0

    return _watch(run, recorder, conclude)


def verify(
    run: Run,
    against: Path,
    tolerance: Tolerance | None,
    tell: Callable[[Verdict], object],
    *,
    hide_output: bool = False,
) -> int:
    comparison = Comparison(against.absolute(), tolerance, run.calls)

    def conclude(failure: str | None, is_stopped: bool) -> int:
        tell(verdict := comparison.verdict(failure, is_stopped=is_stopped))
        if verdict.outcome == "failed":
            raise ToolError(failure or f"nothing was compared: {_NOTHING}")
        return _STATUSES.get(verdict.outcome, 0)

    def start_twins(running: contextlib.ExitStack) -> None:
        from compat._tools.verify.twins import following

        if tolerance is None or any(tolerance):  # No twin has a say in whether the bits are equal.
            _, _, device = comparison.baseline.environment["devices"].partition(" ")
            following.install(functools.partial(patch, running), comparison.shadows, device)

    watches_scan = comparison.baseline.version > 1
    return _watch(run, comparison, conclude, start_twins, hide_output, watches_scan)


def _watch(
    run: Run,
    listener: Listener,
    conclude: Conclude,
    prepare: Callable[[contextlib.ExitStack], None] = lambda running: None,
    hide_output: bool = False,
    watches_scan: bool = True,
) -> int:
    """`prepare` is called when the program has imported Flax, and its jaxprs are being kept."""
    root, running = Path.cwd().resolve(), contextlib.ExitStack()
    witnesses: list[Witness] = []
    run.program.prepare()
    if run.mode:
        make_default(run.mode)

    def watch_flax() -> None:
        from compat._tools.verify.recording import environment, watching, witness
        from compat_engine.adapters import jax_programs

        witnesses.append(witness.Witness(listener, root))
        watching.install(witnesses[0], running)
        running.callback(environment.forget_arithmetic)
        jax_programs.on_lowering(functools.partial(patch, running), environment.note_arithmetic)
        prepare(running)

    def end(failure: str | None) -> int:
        is_stopped = False
        try:
            for witness in witnesses:
                is_stopped = witness.is_stopped
                failure = str(witness.error) if witness.error else failure
                witness.finish(reads_modules=failure is None)
        except ToolError as error:
            failure = str(error)
        finally:
            running.close()
        return conclude(failure, is_stopped)

    ending = Ending(end)
    ending.catch_exit()
    ending.refuse_exec()
    with running:
        running.enter_context(lent_streams(hide_output=hide_output))
        observe_from_import(watch_flax)
        after_import("jax", lambda: watch_jax(running, watches_scan))
        status = run.program.run()
        return ending.after(status)


def watch_jax(running: contextlib.ExitStack, watches_scan: bool = True) -> None:
    jax = sys.modules["jax"]
    for name in _OF_JAX:
        patch(running, jax, name, stand_in(name, getattr(jax, name), _if_the_users))
    if watches_scan:
        patch(running, jax.lax, "scan", stand_in("lax.scan", jax.lax.scan, _if_the_users))


def _if_the_users(name: str, transform: Function, caller: FrameType) -> Function:
    """What libraries compile for themselves differs between their releases."""
    if not frames.is_users(caller.f_code.co_filename):
        return transform
    importlib.import_module(NNX)
    from compat._tools.verify.recording.watching import watch

    return watch(name, transform)
