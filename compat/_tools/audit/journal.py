"""What has been seen so far, by running position. It holds none of the program's objects."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.findings.report import GradFacts, ModeName
from compat._tools.running.frames import Spot


class Observation(NamedTuple):
    code: Code
    needs: ModeName
    paths: tuple[str, ...] = ()
    fix: str = ""
    message: str = ""


@dataclass(eq=False)
class Calls:
    """Of one transform or graph function, from one spot."""

    count: int = 0
    has_returned: bool | None = None
    """Whether a call that began has returned. None for what the core does not report."""
    function: str = ""
    observations: dict[Observation, None] = field(default_factory=dict)
    gradients: set[GradFacts] = field(default_factory=set)
    optimizers: set[Spot] = field(default_factory=set)

    def observe(self, observations: Iterable[Observation]) -> None:
        self.observations.update(dict.fromkeys(observations))


class Use(NamedTuple):
    spot: Spot
    kind: Literal["update", "model", "carrier"]


@dataclass
class OldOptimizer:
    subclass: str | None = None
    uses: dict[Use, list[str]] = field(default_factory=dict)
    """With the names that the model has there."""


class Container(NamedTuple):
    spot: Spot
    class_name: str
    attribute: str
    kind: Literal["list", "dict", "other"]


class Hazard(NamedTuple):
    """As in `report.Hazard`."""

    path: str
    line: int
    code: Code
    message: str = ""
    fix: str = ""
    paths: tuple[str, ...] = ()


class ClassName(NamedTuple):
    path: str
    qualified: str


@dataclass
class Journal:
    calls: dict[tuple[Spot, str], Calls] = field(default_factory=lambda: defaultdict(Calls))
    optimizers: dict[Spot, OldOptimizer] = field(default_factory=lambda: defaultdict(OldOptimizer))
    containers: set[Container] = field(default_factory=set)
    rng_layers: set[tuple[Spot, str]] = field(default_factory=set)
    variable_uses: set[tuple[Spot, str]] = field(default_factory=set)
    """As in `report.VariableUse`."""
    hazards: set[Hazard] = field(default_factory=set)
    stable_saves: set[Spot] = field(default_factory=set)
    module_classes: dict[ClassName, bool] | None = None
    """The user's that were defined, and whether each was built, be it as a base. None if this
    Flax refuses plain containers itself."""
    files: set[str] = field(default_factory=set)
    """The user's files that the program loaded."""
    flax_copies_state: bool = False
