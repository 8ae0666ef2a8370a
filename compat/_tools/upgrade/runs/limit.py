"""Stop an audited program after as many calls as `record` would. This module imports JAX."""

import contextlib
from typing import Any

from compat._core.call import observer
from compat._core.function import Function
from compat._tools.running.patching import patch
from compat._tools.verify.recording import watching
from compat._tools.verify.recording.witness import stop_program
from compat._tools.verify.runner import watch_jax
from compat_engine.adapters import jax_adapter


class _Counter:
    """Stands in for the witness of JAX's transforms."""

    def __init__(self, limit: int) -> None:
        self._left = limit

    def count(self) -> None:
        if not jax_adapter.is_tracing():
            self._left -= 1
            if self._left < 0:
                stop_program()

    def is_outermost(self) -> bool:
        return False  # so that it is asked for no subject

    def call(self, *call: Any) -> Any:
        self.count()
        run: Function = call[-1]
        return run()


def install(limit: int) -> None:
    """For good, and after the audit's observer, which hears of the other transforms."""
    counter, audit, running = _Counter(limit), observer.active, contextlib.ExitStack()
    assert audit is not None
    called = audit.called

    def counted(token: object, *details: Any) -> None:
        if getattr(token, "name", "") not in watching.COMPUTE_NOTHING:
            counter.count()
        called(token, *details)

    patch(running, audit, "called", counted)
    patch(running, watching, "_witness", counter)
    watch_jax(running)
