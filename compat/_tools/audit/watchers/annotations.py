"""Watch sharding annotations being written, under any name, on a Flax that does not act on them."""

import functools
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from types import FrameType

from compat._core.function import Function
from compat._tools.audit.journal import Hazard, Journal
from compat._tools.findings.codes import Code
from compat._tools.running import frames
from compat._tools.running.patching import patch
from compat._tools.running.stand_ins import is_internal, stand_in_for_flax
from compat_engine.adapters import flax as flax_adapter

ANNOTATORS = frozenset({"with_metadata", "with_partitioning"})


def install(journal: Journal, running: ExitStack) -> None:
    if flax_adapter.HAS_EAGER_SHARDING:
        return

    def see(caller: FrameType, name: str, options: Mapping[str, object]) -> None:
        annotates = name == "with_partitioning" or options.get("sharding")
        if annotates and "eager_sharding" not in options and (spot := frames.nearest_spot(caller)):
            journal.hazards.add(Hazard(spot.path, spot.line, Code.EAGER_SHARDING))

    def watched(name: str, annotate: Function, caller: FrameType) -> Function:
        def call(*args: object, **options: object) -> object:
            see(caller, name, options)
            return annotate(*args, **options)

        return call

    initialize = flax_adapter.Variable.__init__

    @functools.wraps(initialize)
    def watched_initialize(variable: object, /, *args: object, **options: object) -> None:
        caller = sys._getframe(1)
        while caller.f_back and options and caller.f_locals.get("self") is variable:  # a subclass
            caller = caller.f_back
        if not is_internal(caller):
            see(caller, "Variable", options)
        initialize(variable, *args, **options)

    stand_in_for_flax(ANNOTATORS, lambda origin: watched)
    patch(running, flax_adapter.Variable, "__init__", watched_initialize)
