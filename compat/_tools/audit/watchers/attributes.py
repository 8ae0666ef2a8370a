"""Watch modules being built, for the attributes that a later Flax treats differently."""

import contextlib
import functools
import inspect
import os
import re
import sys
from collections import defaultdict
from contextlib import ExitStack
from types import FrameType
from typing import Any, Literal

from compat._core import own_code
from compat._tools.audit.journal import Container, Journal
from compat._tools.audit.watchers.construction import ClassWatcher, Listener
from compat._tools.running import frames
from compat._tools.running.frames import Spot
from compat._tools.running.stand_ins import is_internal
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import CompatError
from compat_engine.objects import kinds
from compat_engine.objects.layout import ATTRIBUTE
from compat_engine.objects.walk import walk

nnx, Node = flax_adapter.nnx, flax_adapter.Node
_PLAIN = (list, tuple, dict)


class AttributeWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._assignments: dict[type, set[tuple[str, type, Spot]]] = defaultdict(set)
        """For each class: where which attribute was given None, or which type of container."""

    def install(self, running: ExitStack, on_built: list[Listener]) -> None:
        if hasattr(nnx, "List"):  # this Flax refuses plain containers itself
            return
        assign = Node.__setattr__
        classes = ClassWatcher(self._journal)
        running.callback(classes.note_defined)

        def watched_assign(node: Any, name: str, value: Any) -> None:
            old = vars(node).get(name, value)
            assign(node, name, value)
            caller = sys._getframe(1)
            if is_internal(caller):
                return
            if old is not value and not _holds_state(old) and _holds_state(value):
                if old is None:
                    self._record(node, name, type(None), "other")
                elif not isinstance(value, _PLAIN) and (at := frames.spot_of(caller)):
                    # The old value, such as a function, must stay static where it is kept.
                    self._journal.containers.add(Container(at, type(node).__name__, name, "other"))
            if value is None or isinstance(value, _PLAIN):
                is_generated = caller.f_code.co_filename == "<string>"  # by `dataclass`
                spot = frames.spot_of(caller)
                if is_generated:
                    spot = _field_spot(node.__class__, name) or frames.nearest_spot(caller)
                if spot:
                    self._assignments[type(node)].add((name, type(value), spot))
                    self._inspect_attribute(node, name)

        def built(cls: type, node: Any, caller: FrameType) -> None:
            classes.note_built(cls)
            self.inspect(node)
            if isinstance(vars(node).get("rngs"), nnx.Rngs):
                self._record_layer(cls, caller)

        Node.__setattr__ = watched_assign
        on_built.append(built)

    def _record_layer(self, cls: type, caller: FrameType) -> None:
        """Of a subclass in the user's files, the source tells all."""
        layer = next((c for c in cls.__mro__ if flax_adapter.is_layer(c)), None)
        if layer is None or not (spot := frames.nearest_spot(caller)):
            return
        if cls is layer:
            module, file = caller.f_globals.get("__name__"), caller.f_code.co_filename
        else:
            module = next(c for c in cls.__mro__ if layer in c.__bases__).__module__
            file = getattr(sys.modules.get(module), "__file__", None) or ""
            if not file or frames.is_users(file) or own_code.is_our_file(file):
                return
        name = cls.__name__ if frames.is_users(file) else f"{cls.__name__} in {module}"
        self._journal.rng_layers.add((spot, name))

    def inspect(self, node: Any) -> None:
        """A container may be filled long after it was assigned."""
        for name in {name for name, _, _ in list(self._assignments.get(type(node), ()))}:
            self._inspect_attribute(node, name)

    def _inspect_attribute(self, node: Any, name: str) -> None:
        value = vars(node).get(name)
        if isinstance(value, _PLAIN) and _holds_state(value):
            self._record(node, name, type(value), _kind(value))

    def _record(
        self, node: Any, name: str, assigned: type, kind: Literal["list", "dict", "other"]
    ) -> None:
        for attribute, cls, spot in list(self._assignments[type(node)]):
            if (attribute, cls) == (name, assigned):
                self._journal.containers.add(Container(spot, type(node).__name__, name, kind))


@functools.lru_cache(maxsize=4096)
def _field_spot(cls: type, name: str) -> Spot | None:
    """The line that declares a dataclass's field."""
    owner = next((c for c in cls.__mro__ if name in inspect.get_annotations(c)), object)
    with contextlib.suppress(OSError, TypeError):
        path = inspect.getfile(owner)
        lines, first = inspect.getsourcelines(owner)
        for number, line in enumerate(lines, first):
            if frames.is_users(path) and re.match(rf"\s+{name}\s*:", line):
                return Spot(os.path.realpath(path), number, None)
    return None


def _holds_state(value: Any) -> bool:
    try:
        entries = walk([value], ["value"], [ATTRIBUTE]).layout.entries
    except CompatError:  # about a graph node that only Flax takes
        return True
    return any(entry.kind.is_node or entry.kind is kinds.LEAF for entry in entries)


def _kind(container: Any) -> Literal["list", "dict", "other"]:
    items = container.values() if isinstance(container, dict) else container
    if any(isinstance(item, _PLAIN) for item in items):
        return "other"
    if type(container) is dict:
        return "dict" if all(isinstance(key, str) for key in container) else "other"
    return "list" if type(container) is list else "other"
