"""What `compat verify` found. `--format json` prints a `Verdict`, each field as a key."""

from dataclasses import dataclass, field
from typing import Literal

VERSION = 1
SMALL_FAULT = 0.01
BLIND = 0.5
"""A comparison that would let a change of this share pass tells nothing."""

Outcome = Literal["same", "rounding", "different", "unknown", "failed"]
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


@dataclass
class Compared:
    calls: int = 0
    recorded_calls: int = 0
    modules: int = 0
    arrays: int = 0
    identical: int = 0
    """Of the arrays: bit for bit."""


@dataclass
class Sensitivity:
    """How small a change in all that one function computes would have shown, as a share of it."""

    subject: str
    place: str
    first: float
    """In its first call. Zero where the bits were the same."""
    worst: float = 0.0
    calls: int = 0
    sharp_calls: int = 0
    """Up to this call, a `SMALL_FAULT` would have shown."""


@dataclass
class Rounding:
    """Differences that are too large for the usual tolerances, and yet are rounding."""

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
    further: list[Difference]
    """The first of each other function that does not depend on an earlier one."""
    sensitivity: list[Sensitivity]
    largest_ratio: float | None
    """Of a leaf's difference to its noise. None where one that has no noise differs."""
    rounding: Rounding | None
    environment: dict[str, tuple[str, str]]
    """The versions and settings that differ: as recorded, and now."""
    notes: list[str]
    version: int = VERSION
