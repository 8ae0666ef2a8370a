"""What `compat verify` found. `--format json` prints a `Verdict`, each field as a key."""

from dataclasses import dataclass, field
from typing import Literal

VERSION = 1

Outcome = Literal["same", "rounding", "different", "failed"]
DifferenceKind = Literal["inputs", "outputs", "module", "missing call", "missing leaf"]


@dataclass(frozen=True)
class LeafDifference:
    path: str
    detail: str
    size: float | None = None
    """Relative to the array's norm. None if the two cannot be subtracted."""


@dataclass(frozen=True)
class Difference:
    kind: DifferenceKind
    message: str
    subject: str
    """The function, or the module's class."""
    number: int
    """Among the calls of that function or the modules of that class, from 1."""
    call: int | None
    """Among all calls, from 1. None for a module."""
    file: str
    line: int
    leaves: list[LeafDifference] = field(default_factory=list)
    """The largest first."""


@dataclass
class Compared:
    calls: int = 0
    recorded_calls: int = 0
    modules: int = 0
    arrays: int = 0
    identical: int = 0
    """Of the arrays: bit for bit."""


@dataclass
class Rounding:
    """Differences that are too large for the tolerances, but grew out of smaller ones."""

    first_call: int
    largest: float
    path: str
    """Of the largest."""
    blind_from_call: int | None = None
    """From here on, a fault of 1% could pass for rounding."""


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    compared: Compared
    difference: Difference | None
    """The first one."""
    rounding: Rounding | None
    environment: dict[str, tuple[str, str]]
    """The versions and settings that differ: as recorded, and now."""
    notes: list[str]
    version: int = VERSION
