"""Watch for writes to what a JAX transform captured, where this Flax lets them pass."""

import functools
import sys
from contextlib import ExitStack
from typing import Any

from compat._core.function import Function
from compat._tools.audit.journal import Hazard, Journal
from compat._tools.findings.codes import Code
from compat._tools.running import frames
from compat._tools.running.patching import patch
from compat_engine.adapters import flax as flax_adapter, jax_adapter


def install(journal: Journal, running: ExitStack) -> None:
    def allowed(state: Any) -> None:
        if not jax_adapter.is_tracing() or flax_adapter.is_from_this_trace(state):
            return
        if spot := frames.nearest_spot(sys._getframe()):
            journal.hazards.add(Hazard(spot.path, spot.line, Code.CAPTURED_WRITE))

    is_valid = flax_adapter.TraceState.is_valid

    def watched_is_valid(state: Any) -> Any:
        if answer := is_valid(state):
            allowed(state)
        return answer

    def watched(write: Function) -> Function:
        @functools.wraps(write)
        def watched_write(variable: Any, /, *args: Any, **kwargs: Any) -> Any:
            state = flax_adapter.trace_state_of(variable)
            result = write(variable, *args, **kwargs)
            if state is not None:
                allowed(state)
            return result

        return watched_write

    if not flax_adapter.checks_trace_level():
        patch(running, flax_adapter.TraceState, "is_valid", watched_is_valid)
    for name in flax_adapter.UNCHECKED_WRITERS:
        patch(running, flax_adapter.Variable, name, watched(getattr(flax_adapter.Variable, name)))
