"""Keep track of the program's modules without keeping them alive, to read each one last."""

import types
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from compat._tools.verify.recording.events import Kind, Reading, Subject
from compat._tools.verify.recording.leaves import read_attributes
from compat_engine.adapters import flax as flax_adapter

nnx = flax_adapter.nnx
_CONTAINERS = ("Dict", "List", "_NumberedDict")
"""A migration adds these."""


class Tracked(NamedTuple):
    subject: Subject
    number: int
    place: str
    fields: dict[str, Any]
    """The module's own `__dict__`. So one that is part of a cycle lives until the end."""


class Modules:
    def __init__(self) -> None:
        self._counts = Counter[Subject]()
        self._alive: dict[int, tuple[weakref.ref[Any], Tracked]] = {}
        self._dead = deque[Tracked]()
        """A module may die at any point, as in the middle of a trace. It is read a little later."""

    def add(self, node: object, kind: Kind, place: str) -> None:
        is_optimizer = isinstance(node, nnx.Optimizer)
        name = "Optimizer" if is_optimizer else type(node).__name__
        is_random = isinstance(node, nnx.Rngs | nnx.RngStream)
        if (key := id(node)) in self._alive or is_random or name in _CONTAINERS:
            return
        subject = Subject(kind, name)
        self._counts[subject] += 1
        # Python 3.13 keeps the values in the object, and would clear them along with a cycle.
        object.__setattr__(node, "__dict__", dict(vars(node)))
        alive, dead = self._alive, self._dead
        reference = weakref.ref(node, lambda _: dead.append(alive.pop(key)[1]))
        alive[key] = reference, Tracked(subject, self._counts[subject], place, vars(node))

    def take_dead(self) -> Iterator[tuple[Tracked, Reading]]:
        while self._dead:
            yield (tracked := self._dead.popleft()), self._read(tracked)

    def take_all(self) -> Iterator[tuple[Tracked, Reading]]:
        alive = [(reference(), tracked) for reference, tracked in list(self._alive.values())]
        yield from self.take_dead()
        yield from ((tracked, self._read(tracked)) for node, tracked in alive if node is not None)

    def _read(self, tracked: Tracked) -> Reading:
        """Without what lives on after it, at which the two runs could look at different times."""
        attributes = flax_adapter.split_module(types.SimpleNamespace(**tracked.fields))[1]
        if tracked.subject.name == "Optimizer":
            attributes.pop("model", None)
        return read_attributes(tracked.subject.name, attributes, opaque=self._alive)
