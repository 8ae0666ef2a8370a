"""From the name of a mode to the two switches."""

import contextlib
import os
from collections.abc import Iterator

from compat._core.modes.switches import set_graph_mode, set_graph_updates
from compat._tools.findings.report import ModeName

FLAGS: dict[ModeName, tuple[bool, bool]] = {
    "legacy": (True, True),
    "shared": (True, False),
    "tree": (False, False),
}
"""`graph` and `graph_updates`."""


@contextlib.contextmanager
def entered(mode: ModeName) -> Iterator[None]:
    graph, graph_updates = FLAGS[mode]
    with set_graph_mode(graph), set_graph_updates(graph_updates):
        yield


def make_default(mode: ModeName) -> None:
    """Through the environment, so that it holds in every thread and child process."""
    for name, flag in zip(("COMPAT_GRAPH_MODE", "COMPAT_GRAPH_UPDATES"), FLAGS[mode], strict=True):
        os.environ[name] = str(flag).lower()
