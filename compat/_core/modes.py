"""From the keywords and the context to a backend."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from compat._mode import require_bool, set_graph_mode, set_graph_updates
from graph_mode.backend import LEGACY, SHARED
from tree_mode.backend import TREE, Backend


class Mode(NamedTuple):
    """Part of the key of every cache, since nested transforms follow the context."""

    backend: Backend
    graph: bool
    graph_updates: bool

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


class Flags:
    """The `graph=` and `graph_updates=` keywords. None leaves the choice to the context."""

    def __init__(self, graph: bool | None = None, graph_updates: bool | None = None) -> None:
        for name, value in (("graph", graph), ("graph_updates", graph_updates)):
            if value is not None:
                require_bool(f"`{name}`", value)
        self.graph, self.graph_updates = graph, graph_updates

    def mode(self) -> Mode:
        graph, updates = set_graph_mode.current_value(), set_graph_updates.current_value()
        backend = _backend(
            graph if self.graph is None else self.graph,
            updates if self.graph_updates is None else self.graph_updates,
        )
        return Mode(backend, graph, updates)

    def possible_backends(self) -> list[Backend]:
        graphs, updates = (
            (True, False) if flag is None else (flag,) for flag in (self.graph, self.graph_updates)
        )
        return [_backend(graph, update) for graph in graphs for update in updates]
