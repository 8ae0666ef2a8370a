"""From the name of a mode to the two switches."""

import os

from compat._tools.report import Mode

FLAGS: dict[Mode, tuple[bool, bool]] = {
    "legacy": (True, True),
    "shared": (True, False),
    "tree": (False, False),
}
"""`graph` and `graph_updates`."""


def make_default(mode: Mode) -> None:
    """Through the environment, which is where a new thread takes its mode from."""
    for name, flag in zip(("COMPAT_GRAPH_MODE", "COMPAT_GRAPH_UPDATES"), FLAGS[mode], strict=True):
        os.environ[name] = str(flag).lower()
