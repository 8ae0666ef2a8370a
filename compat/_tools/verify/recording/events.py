"""What a run is made of, for `record` and `verify`. This module imports no JAX."""

import enum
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

    @property
    def is_state(self) -> bool:
        return self in (Role.STATE, Role.WEIGHT)


class Leaf(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """An array or a number, without its contents."""

    names: tuple[str, ...]
    """Such as `model.layers[0].kernel`. A shared Variable has several."""
    dtype: str
    shape: tuple[int, ...]
    role: Role


Reading = dict[Leaf, bytes]
"""Each leaf's packed `Fingerprint`. It is empty if the array is donated or abstract."""
Environment = dict[str, str]
"""The versions, and the settings that change numbers."""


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

    @property
    def is_grad(self) -> bool:
        """As for `value_and_grad`, or `jit of grad`."""
        return "grad" in self.transform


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

    def see(self, event: Event) -> None: ...
