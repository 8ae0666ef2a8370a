"""What a child process is asked to do, and what it answers. Neither outlives the command."""

from typing import Literal

import msgspec

from compat._tools.findings.report import ModeName

Command = Literal["record", "audit", "verify"]
Spot = tuple[str, int, int]
"""A real path, a line and an offset in UTF-8."""


class Job(msgspec.Struct):
    command: Command
    target: str
    arguments: list[str]
    is_module: bool
    mode: ModeName
    calls: int | None
    contents: dict[str, bytes]
    """By real path: what the program is to find in these files."""
    recording: str
    result: str
    """The file for the audit or the verdict."""
    probes: str
    """The file for `Probed`."""

    @property
    def is_probed(self) -> bool:
        """Only what the original's recording covers can be proven."""
        return self.command == "record" and not self.contents


class Probed(msgspec.Struct):
    loaded: list[str] = []
    """Those of `Job.contents` that were imported or run."""
    unreached: list[Spot] = []
    repeated: list[Spot] = []
    variable_shardings: list[Spot] = []
