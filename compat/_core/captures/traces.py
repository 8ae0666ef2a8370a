"""What the kept traces of one program rest on.

All that the code can have read of a module must stay as it was, and so must the way to it. Other
captured values are constants, as in JAX, but none of them may give way to a module.
"""

import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax

from compat._core.captures import links, origins
from compat._core.captures.checks import Checks, reference
from compat._core.captures.links import Link, Route
from compat._core.captures.names import Chain
from compat._core.captures.overlap import Overlap
from compat._core.captures.reach import Reach
from compat._core.captures.watch import Use, Watch, current
from compat_engine.objects import statics
from compat_engine.objects.layout import Flat
from compat_engine.plan.contents import CONTAINERS

_NAMED = (links.GLOBAL, links.NAMED_ITEM, links.CELL, links.ATTRIBUTE)


class Staleness(NamedTuple):
    reason: str
    captured: str | None = None
    """The name of what has changed."""


class Traces:
    """JAX keeps the traces, one for each set of types."""

    def __init__(self, replaces: Staleness | None) -> None:
        self.program: object = None
        self.replaces = replaces
        """Why the last program for this key was dropped, until that has been told."""
        self.count, self.can_go_stale, self._is_complete = 0, False, True
        self.orders: Hashable = None
        """Those of the modules' attributes, if a trace may have gone through them."""
        self.captured_arrays: set[int] = set()
        """The `id`s of the arrays that must outlive a donation."""
        self.overlaps: list[Overlap] = []
        self._checks: list[Checks] = []
        self._gone: Route | None = None
        self._ran: dict[int, tuple[types.CodeType, type | None]] = {}
        self._used: list[tuple[Callable[[], object], Use]] = []

    def add(self, watch: Watch, flat: Flat, overlaps: list[Overlap]) -> None:
        reach, names = watch.reach, watch.reach.names
        exact, moduleless = _links_of_modules(reach), list(_places_for_modules(reach))
        if exact or moduleless:
            self._checks.append(Checks(reach, watch.function, exact, moduleless, self._release))
        self._is_complete &= watch.is_complete
        self.can_go_stale |= bool(self._checks) or not self._is_complete
        self.count, self.replaces = self.count + 1, None
        if Chain("vars") in names.globals or "__dict__" in names.attributes:
            self.orders = flat.attribute_orders()
        self.captured_arrays |= {id(link.value) for link in exact if _is_array(type(link.value))}
        self.overlaps += overlaps
        self._ran |= reach.ran
        self._used += [(reference(reach.objects[key]), use) for key, use in watch.used.items()]

    def _release(self, route: Route) -> None:
        """What a trace rests on is gone. The program would keep its arrays, and cannot run."""
        self._gone, self.program, self._checks, self._used = route, None, [], []

    def staleness(self, function: object) -> Staleness | None:
        if not self._is_complete:
            return Staleness("its last trace could not be watched, as under a debugger")
        route = None
        for checks in self._checks:
            route = route or checks.failure(function)
        route = route or self._gone
        return route and Staleness(f"captured {route} changed", str(route))

    def reuse(self, flat: Flat) -> None:
        """The function does not run again, but an enclosing trace rests on all that it did."""
        for overlap in self.overlaps:
            overlap.check(flat)
        if outer := current():
            for code, owner in list(self._ran.values()):
                outer.ran(code, None, owner)
            for find, use in self._used:
                if (node := find()) is not None:
                    outer.use(node, use)


def _links_of_modules(reach: Reach) -> list[Link]:
    for buffer in reach.buffers & reach.within_nodes:
        reach.link(reach.objects[buffer], links.BYTES)
    ways = reach.leading_to(reach.nodes)
    holders = {link.owner for link in ways}  # a container must not gain or lose a module
    return ways + [
        link
        for link in reach.links.values()
        if (link.fetch.is_content and link.owner in reach.within_nodes)
        or (link.fetch is links.OUTLINE and link.owner in holders)
    ]


def _places_for_modules(reach: Reach) -> Iterator[Link]:
    """Each place that the code may have read, and in which the user can put something else."""
    held, handled = set[int](), reach.names.handled
    for link in reach.links.values():
        if link.fetch not in links.PLACES or link.owner in reach.within_nodes or _is_code(link):
            continue
        is_held = link.owner in held or link.fetch is links.NAMED_ITEM
        if is_held or _is_users_holder(reach.objects[link.owner]):
            yield link
            is_counted = link.fetch in _NAMED and link.key not in handled
            if not is_counted and _is_value(type(link.value)):
                held.add(id(link.value))


def _is_users_holder(owner: Any) -> bool:
    """A function, file, class or object of the user's."""
    cls = type(owner)
    if cls is types.FunctionType:
        return origins.is_users_code(owner.__globals__)
    if issubclass(cls, types.ModuleType):
        return origins.is_users_code(vars(owner))
    if issubclass(cls, type):
        return origins.is_users_class(owner)
    return not (_is_value(cls) or origins.hides_its_state(cls))


def _is_value(cls: type) -> bool:
    is_record = statics.is_record(cls) and not statics.is_unique(cls)
    return is_record or issubclass(cls, (*CONTAINERS, functools.partial))


def _is_code(link: Link) -> bool:
    """An import, a class, a method or a builtin."""
    if link.fetch is links.CLASS_ATTRIBUTE:
        return hasattr(type(link.value), "__get__") or str(link.key).startswith("__")
    is_builtin = link.value is links.MISSING and link.fetch in (links.GLOBAL, links.NAMED_ITEM)
    return is_builtin or issubclass(type(link.value), (type, types.ModuleType))


def _is_array(cls: type) -> bool:
    # Up to JAX 0.5 `Array` is an abstract base class, which hashes the classes that it tests.
    return type(cls).__hash__ is not None and issubclass(cls, jax.Array)
