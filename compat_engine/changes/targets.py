"""The objects that a write-back changes in place, and the refusals that come before it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.errors import AliasError, CompatError
from compat_engine.objects import statics
from compat_engine.objects.layout import Flat, Layout


class CapturedWriteError(CompatError, flax_adapter.TraceContextError):
    """A function wrote to an object that is not among its arguments."""

    target: Any = None
    """The module or Variable, if it is known."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)  # Flax's own would add a link to its docs

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args

    @classmethod
    def about(
        cls, subject: str, remedy: str, target: object = None, holder: object = None
    ) -> "CapturedWriteError":
        """`remedy` names what to pass, and `holder` is the plain object that it lies in."""
        message = (
            f"Cannot mutate {subject} from a different trace level: it was captured from outside "
            f"the transformed function, so the write would be lost. Pass {remedy} as an argument "
            "of the function, and of each transformed function around it."
        )
        if holder is not None:
            message += (
                f" The {type(holder).__name__} that holds it is a plain object, which cannot be "
                "passed. If it is an `nnx.Module` instead, it can, and a transform of its method "
                "passes it for you."
            )
        if flax_adapter.HAS_REF_OPTION and isinstance(target, flax_adapter.Variable):
            message += " Or, to write only its value, make the Variable with `ref=True`."
        error = cls(message)
        error.target = target
        return error


class Targets(NamedTuple):
    """The entries that a write-back changes in place."""

    all: tuple[int, ...]
    containers: tuple[int, ...]

    def check(self, flat: Flat) -> None:
        if self.all and (access.thread.listener or jax_adapter.is_tracing()):
            check_trace_level(flat, self.all)
        if self.containers:
            _check_containers_are_distinct(flat, self.containers)


def check_trace_level(flat: Flat, targets: Sequence[int]) -> None:
    """Refuse writes to objects from outside the current trace. Some Flax releases do not."""
    if listener := access.thread.listener:
        listener.writing(flat.objects[index] for index in targets)
    if not jax_adapter.is_tracing():
        return
    layout, level = flat.layout, flax_adapter.TraceState()
    accepted = None
    for index in targets:
        node = _enclosing_node(layout, index)
        if node < 0 or (made := flax_adapter.created_at(flat.objects[node])) is accepted:
            continue
        if not made == level:  # noqa: SIM201  (old releases define only `==`)
            subject = f"`{layout.name(index)}`"
            error = CapturedWriteError.about(subject, "the object that holds it")
            error.target = flat.objects[node]
            raise error
        accepted = made


def are_from_this_trace(objects: Sequence[object]) -> bool:
    """Whether they are all modules or Variables to which `check_trace_level` would allow writes."""
    if not all(map(statics.is_node, objects)):
        return False
    level, states = flax_adapter.TraceState(), map(flax_adapter.created_at, objects)
    return all(made == level for made in {id(state): state for state in states}.values())


def _enclosing_node(layout: Layout, index: int) -> int:
    while index >= 0 and not layout.entries[index].kind.is_node:
        index = layout.places[index].parent
    return index


def _check_containers_are_distinct(flat: Flat, containers: Sequence[int]) -> None:
    """A plain container that is passed twice is two inside, so neither saw the other's writes."""
    counts = Counter(map(id, flat.objects))
    for index in containers:
        if counts[id(obj := flat.objects[index])] > 1:
            names = [flat.layout.name(i) for i, other in enumerate(flat.objects) if other is obj]
            raise AliasError(
                f"One {type(obj).__name__} is passed as `{'` and as `'.join(names)}`, and the "
                "function changes it. Pass it once, or pass a copy."
            )
