"""`CheckpointManager`."""

import contextlib
import operator
import re
import threading
import traceback
import warnings
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, SupportsIndex

from typing_extensions import Self

from compat._checkpoints.fitting.report import Report
from compat._checkpoints.formats import manifest, orbax_files
from compat._checkpoints.restoring import restore
from compat._checkpoints.storage import directories, locks, processes
from compat._core.call.public import user_facing
from compat_engine.adapters import versions
from compat_engine.changes.write_back import despite_interrupts
from compat_engine.errors import ArgumentError, CheckpointError, VersionError

with versions.importing_orbax():
    import orbax.checkpoint as ocp

_UNFINISHED_STEP = re.compile(r"\d+\.orbax-checkpoint-tmp.*")


def _whole_number(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if type(value) is not bool and (number := operator.index(value)) >= least:
            return number
    raise ArgumentError(f"`{name}` takes an int from {least} up, not {value!r}.")


_unfinished: set["CheckpointManager"] = set()


def _finish_all() -> None:
    for manager in list(_unfinished):
        try:
            manager.wait_until_finished()
        except (CheckpointError, VersionError):
            traceback.print_exc()


# `atexit` is too late: by then, the thread pools that Orbax writes with take no more work.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]


class CheckpointManager:
    """The checkpoints of a training run, by step. It saves in the background, and deletes old ones.

    It stands on Orbax's manager, whose names and meanings it keeps. Use it in a `with` block, whose
    end waits for the last save. With several processes, all must make each call.

    Args:
        directory: Where the steps are. It is made if need be.
        max_to_keep: How many of the latest steps are kept. None keeps all.
        save_interval_steps: `save` takes the steps that are multiples of this, and a first one.

    Modes:
        Nothing differs.

    Example:
        >>> import tempfile
        >>> run = {"model": nnx.Linear(2, 3, rngs=nnx.Rngs(0)), "losses": []}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with compat.CheckpointManager(folder, max_to_keep=2) as manager:
        ...         for step in range(3):
        ...             run["losses"].append(1 / 2**step)
        ...             saved = manager.save(step, run)
        ...         report = manager.restore(run, step=1)
        ...         print(manager.all_steps(), run["losses"])
        [1, 2] [1.0, 0.5]
    """

    __module__ = "compat"

    @user_facing
    def __init__(
        self,
        directory: directories.Location,
        *,
        max_to_keep: int | None = None,
        save_interval_steps: int = 1,
    ) -> None:
        self.directory = directories.writable(directory)
        self._interval = _whole_number("save_interval_steps", save_interval_steps, 1)
        if max_to_keep is not None:
            max_to_keep = _whole_number("max_to_keep", max_to_keep, 1)
        options = ocp.CheckpointManagerOptions(
            save_interval_steps=self._interval, max_to_keep=max_to_keep
        )
        # Ctrl-C cannot strike there. If it stopped Orbax halfway, its threads would go on writing.
        self._worker = ThreadPoolExecutor(1, "compat.CheckpointManager")
        self._saving: Future[None] | None = None
        self._is_closed = False
        with orbax_files.explained(f"{self.directory} cannot hold checkpoints."):
            directories.require_only_steps(self.directory)
            self._orbax = ocp.CheckpointManager(
                self.directory, options=options, item_handlers=orbax_files.writer()
            )

    @user_facing
    def save(self, step: SupportsIndex, node: object, *, force: bool = False) -> bool:
        """Start to save the values that `node` has now. It may then be changed or donated.

        It first waits for the save before it. If that failed, it raises.

        Args:
            step: The number of the step.
            node: What `compat.save` takes.
            force: Whether to save a step that is off the interval. It must be after the latest.

        Returns:
            Whether the step is being saved.
        """
        step = _whole_number("step", step, 0)
        if self._is_closed:
            raise CheckpointError("This manager is closed. Save inside its `with` block.")
        latest = self.latest_step()
        if not (force or self._orbax.should_save(step)):
            if latest is not None and step < latest and step % self._interval == 0:
                message = f"Steps before {latest} are not saved, since {self.directory} has that."
                warnings.warn(f"{message} A new run needs a new directory.", stacklevel=3)
            return False
        self.wait_until_finished()
        if latest is not None and step <= latest:  # Orbax would delete the later one first
            raise CheckpointError(
                f"{self.directory} already has step {latest}, so step {step} cannot be forced. "
                "Force only a step that is after `latest_step()`."
            )
        snapshot, is_copied = manifest.take(node), Future[bool]()
        with contextlib.ExitStack() as held:
            processes.on_first(lambda: self._claim(step, held))
            _unfinished.add(self)
            self._saving = self._worker.submit(
                self._write, step, snapshot, is_copied, held.pop_all()
            )
        despite_interrupts(is_copied.result)
        if not is_copied.result():
            self.wait_until_finished()
        return True

    def _write(
        self,
        step: int,
        snapshot: manifest.Snapshot,
        is_copied: Future[bool],
        held: contextlib.ExitStack,
    ) -> None:
        """`held` has the directory's lock."""
        try:
            with held, orbax_files.explained(f"Step {step} was not saved in full."):
                self._orbax.save(step, args=orbax_files.arguments(snapshot), force=True)
                snapshot.arrays.clear()  # so that the loop can free them
                is_copied.set_result(True)
                self._orbax.wait_until_finished()
        except (CheckpointError, VersionError):
            with contextlib.suppress(Exception):
                self._orbax.reload()  # it has counted the step, and dropped those that it outdates
            raise
        finally:
            if not is_copied.done():
                is_copied.set_result(False)

    @directories.explained()
    def _claim(self, step: int, held: contextlib.ExitStack) -> None:
        """Orbax would write over the step of another job, or into the same files."""
        if directories.is_remote(self.directory):
            return
        held.enter_context(locks.only_writer(self.directory, self.directory))
        if (self.directory / str(step)).exists():
            raise CheckpointError(
                f"{self.directory} already has step {step}, which is never replaced. Is another "
                "job saving there?"
            )
        for entry in self.directory.iterdir():
            if _UNFINISHED_STEP.fullmatch(entry.name):  # what a killed job left
                directories.remove(entry)

    @user_facing
    def restore(self, target: object, step: SupportsIndex | None = None, **options: Any) -> Report:
        """Fill some objects in place from a step.

        Args:
            target: What `compat.restore` takes.
            step: One of `all_steps()`. None is the latest.
            **options: Those of `compat.restore`.

        Returns:
            The report of `compat.restore`.
        """
        self.wait_until_finished()
        step = self.latest_step() if step is None else _whole_number("step", step, 0)
        if step is None:
            raise CheckpointError(f"{self.directory} has no steps. Ask `latest_step()` first.")
        if step not in (steps := self.all_steps()):
            raise CheckpointError(
                f"{self.directory} has no step {step}. Its latest: {steps[-12:]}."
            )
        return restore(self.directory / str(step), target, **options)

    def all_steps(self) -> list[int]:
        """The steps that are kept, in order, with one that is still being saved."""
        if self._saving and self._saving.done():
            self.wait_until_finished()
        return sorted(self._orbax.all_steps())

    def latest_step(self) -> int | None:
        """The last of `all_steps()`, or None."""
        return max(self.all_steps(), default=None)

    def reload(self) -> None:
        """Look at the directory again, for the steps that another job has saved or deleted."""
        self.wait_until_finished()
        with orbax_files.explained(f"{self.directory} cannot be read."):
            self._orbax.reload()

    @user_facing
    def wait_until_finished(self) -> None:
        """Wait for the save in the background, and raise `CheckpointError` if it failed."""
        if not (saving := self._saving):
            return
        wait([saving])
        self._saving = None
        _unfinished.discard(self)
        saving.result()

    def close(self) -> None:
        """Wait for the last save, as the end of a `with` block does."""
        self._is_closed = True
        with contextlib.suppress(RuntimeError):  # it is closed already, or Python is ending
            self._worker.submit(self._orbax.close)  # which can only repeat the save's own failure
        self._worker.shutdown()
        self.wait_until_finished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
