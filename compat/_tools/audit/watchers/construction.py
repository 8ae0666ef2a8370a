"""Tell the watchers of each module that the program builds."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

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
