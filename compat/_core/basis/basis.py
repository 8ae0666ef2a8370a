"""What one trace rests on, kept for as long as the trace is."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax

from compat._core.basis import relevance
from compat._core.basis.checks import Checks
from compat._core.basis.overlap import StoredReads, WrittenReads
from compat._core.basis.recording import Recording


class Staleness(NamedTuple):
    reason: str
    captured: str | None = None
    """The name of what has changed, if it is a module's or leads to one."""


_UNSEEN = Staleness("its last trace could not be watched, as under a debugger")


class Basis:
    """With `reach.is_exact` all that was read is checked, and else what concerns modules."""

    def __init__(self, recording: Recording, overlaps: list[StoredReads | WrittenReads]) -> None:
        reach = recording.reach
        self.overlaps = overlaps
        self._stale = None if recording.is_complete else _UNSEEN
        if reach.is_exact and reach.doubt:
            self._stale = Staleness(f"it uses `{reach.doubt}`, whose changes cannot be seen")
        of_modules, passed = relevance.of_modules(recording)
        compared = list(reach.links.values()) if reach.is_exact else of_modules
        function, in_module = recording.function, set(map(id, (*of_modules, *passed)))
        self._checks = [Checks(reach, function, compared, in_module, passed)] if compared else []
        if not reach.is_exact:
            vacancies, ways = relevance.vacancies(recording, set(map(id, of_modules)))
            if vacancies:
                ids = set(map(id, vacancies))
                self._checks.append(Checks(reach, function, vacancies, ids, ways, is_lenient=True))
        values = (link.value for link in compared)
        self.arrays = {id(value) for value in values if _is_array(type(value))}
        """The `id`s of the arrays that must outlive a donation."""
        self.can_go_stale = bool(self._stale or self._checks)
        self._ran = list(reach.ran.values())
        self._used = [(_reference(reach.objects[key]), use) for key, use in recording.used.items()]

    def staleness(self, function: object) -> Staleness | None:
        if self._stale:
            return self._stale
        for checks in self._checks:
            if failure := checks.failure(function):
                name = str(failure.route)
                return Staleness(f"captured {name} changed", name if failure.is_in_module else None)
        return None

    def replay(self, recording: Recording) -> None:
        """The function does not run again, but an enclosing trace rests on all that it did."""
        for code, owner in self._ran:
            recording.ran(code, None, owner)
        for reference, use in self._used:
            if (node := reference()) is not None:
                recording.use(node, use)


def _reference(node: object) -> Callable[[], object]:
    try:
        return weakref.ref(node)
    except TypeError:
        return lambda: node


def _is_array(cls: type) -> bool:
    # Up to JAX 0.5 `Array` is an abstract base class, which hashes the classes that it tests.
    return type(cls).__hash__ is not None and issubclass(cls, jax.Array)
