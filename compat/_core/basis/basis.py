"""What one trace rests on, kept for as long as the trace is."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from compat._core.basis import relevance
from compat._core.basis.checks import Checks, reference
from compat._core.basis.links import Link, Route
from compat._core.basis.recording import Recording


class Staleness(NamedTuple):
    reason: str
    captured: str | None = None
    """The name of what has changed."""

    @classmethod
    def of(cls, route: Route) -> "Staleness":
        return cls(f"captured {route} changed", str(route))


_UNSEEN = Staleness("its last trace could not be watched, as under a debugger")


class Basis:
    def __init__(
        self, recording: Recording, read: list[Link], on_death: Callable[[Route], None]
    ) -> None:
        reach = recording.reach
        self._is_complete = recording.is_complete
        exact, vacant = relevance.exact(recording, read), list(relevance.vacancies(reach))
        checks = Checks(reach, recording.function, exact, vacant, on_death)
        self._checks = checks if exact or vacant else None
        self.arrays = {id(link.value) for link in exact if _is_array(type(link.value))}
        """The `id`s of the arrays that must outlive a donation."""
        self.can_go_stale = bool(self._checks) or not self._is_complete
        self._ran = list(reach.ran.values())
        self._used = [(reference(reach.objects[key]), use) for key, use in recording.used.items()]

    def staleness(self, function: object) -> Staleness | None:
        if not self._is_complete:
            return _UNSEEN
        if self._checks and (route := self._checks.failure(function)):
            return Staleness.of(route)
        return None

    def replay(self, recording: Recording) -> None:
        """The function does not run again, but an enclosing trace rests on all that it did."""
        for code, owner in self._ran:
            recording.ran(code, None, owner)
        for find, use in self._used:
            if (node := find()) is not None:
                recording.use(node, use)


def _is_array(cls: type) -> bool:
    # Up to JAX 0.5 `Array` is an abstract base class, which hashes the classes that it tests.
    return type(cls).__hash__ is not None and issubclass(cls, jax.Array)
