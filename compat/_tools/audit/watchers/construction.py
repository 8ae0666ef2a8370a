"""Watch the program build modules, and note which of its classes it defines and builds."""

import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from compat._tools.audit.journal import ClassName, Journal
from compat._tools.running import frames
from compat_engine.adapters import flax as flax_adapter

Listener = Callable[[type, Any, FrameType], None]
"""Is given the class, the new module and the frame that asked for it."""


def install(listeners: list[Listener]) -> None:
    metaclass = type(flax_adapter.Node)
    construct = metaclass.__call__

    def watched_construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        node = construct(cls, *args, **kwargs)
        for listener in listeners:
            listener(cls, node, sys._getframe(1))
        return node

    metaclass.__call__ = watched_construct


class ClassWatcher:
    """Keeps the journal's list of module classes, with whether each was built."""

    def __init__(self, journal: Journal) -> None:
        self._classes: dict[ClassName, bool] = {}
        self._built: set[type] = set()
        journal.module_classes = self._classes

    def note_built(self, cls: type) -> None:
        if cls not in self._built:
            self._built.add(cls)
            self._classes.update({name: True for base in cls.__mro__ for name in _names(base)})

    def note_defined(self) -> None:
        pending = {flax_adapter.nnx.Module}
        while pending:
            cls = pending.pop()
            pending.update(type.__subclasses__(cls))
            for name in _names(cls):
                self._classes.setdefault(name, False)


def _names(cls: type) -> Iterator[ClassName]:
    """Its methods know the file too, which matters for one that is not in `sys.modules`."""
    methods = (value for value in vars(cls).values() if isinstance(value, FunctionType))
    files = {method.__code__.co_filename for method in methods}
    files.add(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    for file in filter(frames.is_users, files):
        yield ClassName(os.path.realpath(file), cls.__qualname__)
