"""Whether links still lead where they did.

The objects are fetched anew from the function at each check, a level at a time, and compared by
`id`. So the checks keep no model and no array alive.
"""

import operator
import weakref
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from compat._core.basis.link_graph import LinkGraph
from compat._core.basis.links import MISSING, Fetch, Link, Route
from compat._core.basis.summaries import CONTAINERS, MANY_ITEMS
from compat_engine.objects import statics
from compat_engine.plan import native
from compat_engine.plan.picking import Picker, picker

_VALUE_TYPES = (bool, int, float, complex, str, bytes)


class Failure(NamedTuple):
    route: Route
    is_in_module: bool
    """Whether the link led to a module or a Variable, or lay inside one."""


class _Level(NamedTuple):
    fetch: Fetch
    pick_owners: Picker
    keys: list[Any]
    expected: list[Any] | None
    """Summaries or `id`s. None if the links only lead on to others."""
    failures: list[Failure]
    stand_ins: list[Any]
    """For each link the number or string that an equal one may replace, or a container's type."""
    table: tuple[Any, ...] | None
    """The same for the extension, which only tells whether all is as it was."""


class Checks:
    def __init__(
        self,
        graph: LinkGraph,
        function: object,
        compared: Iterable[Link],
        in_module: Container[int] = (),
        passed: Iterable[Link] = (),
        is_lenient: bool = False,
    ) -> None:
        """Each link's owner must be a root or the value of another. `in_module` has `id`s of links.

        The links that are only `passed` may lead elsewhere, and with `is_lenient` nowhere.
        """
        chosen = {id(link): (link, False) for link in passed}
        self._is_lenient = is_lenient
        chosen |= {id(link): (link, True) for link in compared}
        ordered = [chosen[id(link)] for link in graph.links.values() if id(link) in chosen]
        owners = {link.owner for link, _ in ordered}
        roots = [root for root in graph.roots if root in owners and root != id(function)]
        self._roots = [graph.objects[root] for root in roots]
        self._held: list[object] = []
        self._died: list[weakref.ref[Any]] = []
        self._by_reference: dict[int, Failure] = {}
        depths = dict.fromkeys((id(function), *roots), 0)
        groups: dict[tuple[int, Fetch, bool], list[Link]] = defaultdict(list)
        shared = set()
        for link, is_compared in ordered:
            groups[depths[link.owner], link.fetch, is_compared].append(link)
            if not link.fetch.is_summary:
                if id(link.value) in depths:
                    shared.add(id(link.value))
                depths.setdefault(id(link.value), depths[link.owner] + 1)
        positions = {key: at for at, key in enumerate((id(function), *roots))}
        size = len(positions)
        self._levels: list[_Level] = []
        for (_, fetch, is_compared), group in sorted(groups.items(), key=lambda item: item[0][0]):
            owners_at = tuple(positions[link.owner] for link in group)
            failures = [Failure(link.route, id(link) in in_module) for link in group]
            expected, stand_ins = [link.value for link in group], []
            if not fetch.is_summary:
                for link, failure in zip(group, failures, strict=True):
                    positions.setdefault(id(link.value), size)
                    size += 1
                    is_exact = failure.is_in_module or id(link.value) in shared
                    stand_ins.append(
                        self._watch(link.value, failure, is_exact) if is_compared else None
                    )
                expected = list(map(id, expected))
            keys = [link.key for link in group]
            table = None
            if native.IS_IN_USE and fetch.in_c:
                ids = tuple(expected) if is_compared else ()
                table = *fetch.in_c, owners_at, tuple(keys), ids, MISSING
            wanted = expected if is_compared else None
            level = _Level(fetch, picker(owners_at), keys, wanted, failures, stand_ins, table)
            self._levels.append(level)

    def _watch(self, value: object, failure: Failure, is_exact: bool) -> object:
        """See to it that the value's `id` cannot pass to another. Returns its stand-in."""
        # The links out of a container tell whether it still fits, unless they are only a sample.
        if type(value) in CONTAINERS and operator.length_hint(value) <= MANY_ITEMS:
            return None if is_exact else type(value)
        try:
            reference = weakref.ref(value, self._died.append)
        except TypeError:
            self._held.append(value)
        else:
            self._held.append(reference)
            self._by_reference[id(reference)] = failure
        return value if type(value) in _VALUE_TYPES else None

    def failure(self, function: object) -> Failure | None:
        pool = [function, *self._roots]
        for level in self._levels:
            if level.table and native.extension.follow(pool, *level.table):
                continue
            fetch, pick_owners, keys, expected, failures, *_ = level
            try:
                found = list(fetch.many(pick_owners(pool), keys))
                if fetch.is_summary:
                    if expected != found:  # in this order, for a snapshot's `==`
                        return _first_unequal(found, level)
                else:
                    pool += found
                    is_other = expected and list(map(id, found)) != expected
                    if is_other and (failure := _first_other(found, level)):
                        return failure
            except Exception:  # the owner is now of another kind, which may be any
                return None if self._is_lenient else failures[0]
        return self._by_reference[id(self._died[0])] if self._died else None


def _first_unequal(found: Sequence[object], level: _Level) -> Failure:
    triples = zip(found, level.expected or (), level.failures, strict=True)
    return next(failure for now, was, failure in triples if [was] != [now])


def _first_other(found: Sequence[object], level: _Level) -> Failure | None:
    rows = zip(found, level.expected or (), level.stand_ins, level.failures, strict=True)
    for now, identity, stand_in, failure in rows:
        if id(now) == identity or (stand_in is not None and type(now) is stand_in):
            continue
        if type(stand_in) not in _VALUE_TYPES or not statics.same(now, stand_in):
            return failure
    return None
