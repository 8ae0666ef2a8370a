"""Watch Flax's objects being pickled and unpickled, by whichever library."""

import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

from compat._tools.audit.journal import Hazard, Journal
from compat._tools.findings.codes import Code
from compat._tools.running import frames
from compat._tools.running.patching import patch
from compat_engine.adapters import flax as flax_adapter

_OBJECTS = "a State, Variable, GraphDef or module"
_DUMP = f"this pickles {_OBJECTS}, and the newest Flax cannot load what the audited one wrote"
_LOAD = f"this unpickles {_OBJECTS}, which fails on the newest Flax if the audited one wrote it"
_PROTOCOL = ("__reduce__", "__reduce_ex__", "__setstate__")


def install(journal: Journal, running: ExitStack) -> None:
    lines = _Lines(journal)
    for cls in flax_adapter.classes_with_outdated_pickles():
        _watch(lines, running, cls)


class _Lines:
    def __init__(self, journal: Journal) -> None:
        self._hazards = journal.hazards
        self._first: dict[tuple[str, int], str] = {}
        """What each line began with."""

    def record(self, frame: FrameType, message: str) -> None:
        while frame.f_code.co_name in _PROTOCOL and frame.f_back:  # ours, and those of subclasses
            frame = frame.f_back
        if _is_short_lived(frame) or not (spot := frames.nearest_spot(frame)):
            return
        first = self._first.setdefault((spot.path, spot.line), message)
        hazard = Hazard(spot.path, spot.line, Code.PICKLED_STATE, first)
        if (first, message) == (_DUMP, _LOAD):  # `loads(dumps(x))` only copies
            self._hazards.discard(hazard)
        else:
            self._hazards.add(hazard)


def _watch(lines: _Lines, running: ExitStack, cls: Any) -> None:
    reduce, restore = cls.__reduce_ex__, getattr(cls, "__setstate__", _restore)

    def __reduce_ex__(obj: object, protocol: int) -> Any:
        lines.record(sys._getframe(), _DUMP)
        return reduce(obj, protocol)

    def __setstate__(obj: object, state: Any) -> None:
        lines.record(sys._getframe(), _LOAD)
        restore(obj, state)

    patch(running, cls, "__reduce_ex__", __reduce_ex__)
    patch(running, cls, "__setstate__", __setstate__)


def _restore(obj: object, state: Any) -> None:
    """What `pickle` does for a class without `__setstate__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(obj).update(attributes)
    for name, value in (slots or {}).items():
        setattr(obj, name, value)


def _is_short_lived(frame: FrameType) -> bool:
    """A copy, or a message between processes, never meets another Flax."""
    if frame.f_globals.get("__name__") == "copy":
        return True
    return frame.f_code.co_name in ("__copy__", "__deepcopy__") or any(
        module.startswith("multiprocessing.") for module in frames.callers(frame)
    )
