"""What a run is made of, for `record` and `verify`. This module imports no JAX."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec


class Role(enum.IntEnum):
    DATA = 0
    STATE = 1
    """In a Variable or a module."""
    RANDOM = 2
    """A key, or the count of a stream."""
    WEIGHT = 3
    """In a `Param`."""


class Leaf(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """An array or a number, without its contents."""

    names: tuple[str, ...]
    """Such as `model.layers[0].kernel`. A shared Variable has several."""
    dtype: str
    shape: tuple[int, ...]
    role: Role


class Reading(NamedTuple):
    leaves: tuple[Leaf, ...] = ()
    fingerprints: Sequence[bytes] = ()
    """Packed. One is empty if its array is donated, abstract, or a tracer that was left behind."""
    arrays: Sequence[object] = ()
    """A recording has none."""


Environment = dict[str, str]
"""The versions, and the settings that change numbers."""
ARITHMETIC = "narrowest float"
"""In an environment: the bits of the narrowest float that the run has computed with so far."""


class Kind(enum.IntEnum):
    CALL = 0
    MODULE = 1
    """One that the program constructed, as it was last."""
    COPY = 2
    """A module from `merge`, `clone` or a transform. How many there are depends on the mode."""


class Subject(NamedTuple):
    kind: Kind
    name: str
    """Of the function, or the module's class."""
    origin: str = ""
    """Tells functions of one name apart. Recordings of version 1 lack it."""


class Event(NamedTuple):
    subject: Subject
    number: int
    """Among those of its subject, from 1."""
    place: str
    """`file:line` of the call, or of where the module was made."""
    transform: str
    inputs: Reading
    outputs: Reading
    """The result, and the arguments' state afterwards."""
    environment: Environment


class Process(NamedTuple):
    """Under `jax.distributed`."""

    number: int = 0
    total: int = 1


class Listener(Protocol):
    """Its methods raise ToolError."""

    def start(self, process: Process) -> None:
        """Before the first event, when JAX is running."""

    def wants_call(self) -> bool:
        """False stops the program."""

    def expect(self, subject: Subject, inputs: Reading) -> None:
        """A call is about to run. If it raises, no event follows."""

    def see(self, event: Event) -> None: ...
