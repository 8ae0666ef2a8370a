"""From the keywords and the context to a backend."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from compat._core.modes import switches
from compat._core.modes.switches import require_bool, set_graph_mode, set_graph_updates
from compat_engine.backend import Backend
from graph_mode.backend import LEGACY, SHARED
from tree_mode.backend import TREE


class Mode(NamedTuple):
    """Part of the key of every cache, since nested transforms follow the context."""

    backend: Backend
    graph: bool
    graph_updates: bool

    def __str__(self) -> str:
        """The context too, if a keyword has overruled it."""
        context = _backend(self.graph, self.graph_updates)
        suffix = "" if context is self.backend else f" within {context.name}"
        is_unused = not self.graph and not self.graph_updates  # it shows if a keyword sets `graph`
        return f"{self.backend.name}{suffix}{' without graph updates' if is_unused else ''}"

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """JAX may run a function long after the call, when the context has changed."""
        with (
            set_graph_mode(self.graph),
            set_graph_updates(self.graph_updates),
            self.backend.flax_switches(),
        ):
            yield


def _backend(graph: bool, graph_updates: bool) -> Backend:
    return (LEGACY if graph_updates else SHARED) if graph else TREE


_modes: dict[tuple[object, ...], Mode] = {}


class Flags:
    """The `graph=` and `graph_updates=` keywords. None leaves the choice to the context."""

    def __init__(self, graph: bool | None = None, graph_updates: bool | None = None) -> None:
        for name, value in (("graph", graph), ("graph_updates", graph_updates)):
            if value is not None:
                require_bool(f"`{name}`", value)
        self.graph, self.graph_updates = graph, graph_updates

    def mode(self) -> Mode:
        key = self.graph, self.graph_updates, switches.readings()
        return _modes.get(key) or _modes.setdefault(key, self._find_mode())

    def _find_mode(self) -> Mode:
        in_graph, with_updates = set_graph_mode.current_value(), set_graph_updates.current_value()
        graph = in_graph if self.graph is None else self.graph
        updates = with_updates if self.graph_updates is None else self.graph_updates
        return Mode(_backend(graph, updates), in_graph, with_updates)

    def possible_backends(self) -> list[Backend]:
        graphs, updates = (
            (True, False) if flag is None else (flag,) for flag in (self.graph, self.graph_updates)
        )
        return [_backend(graph, update) for graph in graphs for update in updates]
