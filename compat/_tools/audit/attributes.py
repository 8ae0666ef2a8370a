"""Watch modules being built, for the attributes that a later Flax treats differently."""

import sys
from collections import defaultdict
from typing import Any, Literal

from compat._tools.audit import frames
from compat._tools.audit.frames import Spot
from compat._tools.audit.journal import Container, Journal
from compat._tools.stand_ins import is_internal
from tree_mode import flax_adapter, kinds
from tree_mode.errors import CompatError
from tree_mode.layout import ATTRIBUTE
from tree_mode.walk import walk

nnx, Node = flax_adapter.nnx, flax_adapter.Node
_PLAIN = (list, tuple, dict)


class AttributeWatcher:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._assignments: dict[type, set[tuple[str, type, Spot]]] = defaultdict(set)
        """For each class: where which attribute was given None, or which type of container."""

    def install(self) -> None:
        if hasattr(nnx, "List"):  # this Flax refuses plain containers itself
            return
        assign, construct = Node.__setattr__, type(Node).__call__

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
                if spot := frames.nearest_spot(caller) if is_generated else frames.spot_of(caller):
                    self._assignments[type(node)].add((name, type(value), spot))
                    self._inspect_attribute(node, name)

        def watched_construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            node = construct(cls, *args, **kwargs)
            self.inspect(node)
            rngs = vars(node).get("rngs")
            is_flax_layer = cls.__module__.startswith("flax.nnx.nn.")
            if is_flax_layer and isinstance(rngs, nnx.Rngs) and rngs is kwargs.get("rngs"):
                spot = frames.spot_of(sys._getframe(1))
                self._journal.rng_layers.update([(spot, cls.__name__)] if spot else [])
            return node

        Node.__setattr__, type(Node).__call__ = watched_assign, watched_construct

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
