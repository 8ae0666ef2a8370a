"""Whether links still lead where they did.

The objects are fetched anew from the function at each check, a level at a time, and compared by
`id` or by type. So the checks keep no model and no array alive.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from compat._core.captures import links
from compat._core.captures.links import MISSING, Fetch, Link, Route
from compat._core.captures.reach import Reach
from compat._core.captures.summaries import holds_module
from compat_engine.objects import statics
from compat_engine.plan import native
from compat_engine.plan.contents import CONTAINERS
from compat_engine.plan.picking import Picker, picker

_VALUE_TYPES = (bool, int, float, complex, str, bytes)


def reference(value: object, on_death: Callable[[Any], None] | None = None) -> Callable[[], object]:
    """A weak one, if the class allows it."""
    try:
        return weakref.ref(value, on_death)
    except TypeError:
        return lambda: value


class _Group(NamedTuple):
    """What the links of one level have in common."""

    depth: int
    fetch: Fetch
    is_exact: bool


class _Level(NamedTuple):
    fetch: Fetch
    is_exact: bool
    """Otherwise a link may lead to anything else that is no module."""
    pick_owners: Picker
    keys: list[object]
    expected: list[object]
    """Summaries, or else `id`s if it is exact and types if it is not."""
    routes: list[Route]
    stand_ins: list[object]
    """For each link the number, string or tuple that an equal one may replace."""
    table: tuple[Any, ...] | None
    """The same for the extension, which only tells whether all is as it was."""


class Checks:
    def __init__(
        self,
        reach: Reach,
        function: object,
        exact: Iterable[Link],
        moduleless: Iterable[Link],
        on_death: Callable[[Route], None],
    ) -> None:
        """`exact` links must lead to the same object, and `moduleless` ones to no module.

        `on_death` hears of an object that must stay, and has been freed.
        """
        chosen = {id(link): (link, False) for link in moduleless}
        chosen |= {id(link): (link, True) for link in exact}
        ways = reach.leading_to(link.owner for link, _ in chosen.values())
        chosen = {id(link): (link, False) for link in ways} | chosen
        ordered = [chosen[id(link)] for link in reach.links.values() if id(link) in chosen]
        owners = {link.owner for link, _ in ordered}
        roots = [root for root in reach.roots if root in owners and root != id(function)]
        nodes = [root for root in roots if statics.is_node(reach.objects[root])]
        roots = [root for root in roots if root not in nodes]
        self._held: list[object] = []
        self._on_death = on_death
        self._roots = [reach.objects[root] for root in roots]
        self._nodes = [self._reference(reach.objects[node], reach.routes[node]) for node in nodes]
        """The roots that are modules. They go when the user drops them."""
        depths = dict.fromkeys((id(function), *roots, *nodes), 0)
        positions = {key: at for at, key in enumerate(depths)}
        groups: dict[_Group, list[Link]] = defaultdict(list)
        for link, is_exact in ordered:
            groups[_Group(depths[link.owner], link.fetch, is_exact)].append(link)
            if not link.fetch.is_summary:
                depths.setdefault(id(link.value), depths[link.owner] + 1)
        size = len(positions)
        self._levels: list[_Level] = []
        for kind in sorted(groups, key=lambda kind: kind.depth):
            fetch, is_exact, group = kind.fetch, kind.is_exact, groups[kind]
            owners_at = tuple(positions[link.owner] for link in group)
            expected, stand_ins = [link.value for link in group], []
            if not fetch.is_summary:
                for link in group:
                    positions.setdefault(id(link.value), size)
                    size += 1
                stand_ins = [self._hold(link, reach) for link in group] if is_exact else []
                expected = list(map(id if is_exact else type, expected))
            keys, routes, table = [k.key for k in group], [k.route for k in group], None
            if native.IS_IN_USE and fetch.in_c:
                table = *fetch.in_c, owners_at, tuple(keys), tuple(expected), is_exact, MISSING
            pick = picker(owners_at)
            self._levels.append(
                _Level(fetch, is_exact, pick, keys, expected, routes, stand_ins, table)
            )

    def _reference(self, value: object, route: Route) -> Callable[[], object]:
        on_death = self._on_death
        return reference(value, lambda _: on_death(route))

    def _hold(self, link: Link, reach: Reach) -> object:
        """See to it that the value's `id` cannot pass to another. Returns its stand-in."""
        if type(value := link.value) in _VALUE_TYPES or id(value) in reach.fixed:
            return value
        if type(value) not in CONTAINERS:  # the links out of one tell whether it fits
            self._held.append(self._reference(value, link.route))
        return None

    def failure(self, function: object) -> Route | None:
        pool = [function, *self._roots]
        if self._nodes:
            pool += (find() for find in self._nodes)
        for level in self._levels:
            fetch, is_exact, pick_owners, keys, expected, _, _, table = level
            try:
                if table and (found := native.extension.follow(pool, *table)):
                    pool += found
                    continue
                found = list(fetch.many(pick_owners(pool), keys))
                seen = found if fetch.is_summary else list(map(id if is_exact else type, found))
                is_same = expected == seen  # in this order, for a snapshot's `==`
            except MemoryError:
                raise
            except Exception:  # an owner is now of another kind, which may be any
                found, is_same = list(map(fetch.if_any, pick_owners(pool), keys)), False
            owners = () if is_same else pick_owners(pool)
            for at in () if is_same else range(len(found)):
                if not self._still_fits(level, at, owners[at], found[at]):
                    return level.routes[at]
            if not fetch.is_summary:
                pool += found
        return None

    def _still_fits(self, level: _Level, at: int, owner: object, now: object) -> bool:
        was = level.expected[at]
        try:
            if level.fetch.is_summary:
                is_container = not level.is_exact and level.fetch is not links.MODULE_NAMES
                return [was] == [now] or (is_container and not holds_module(owner))
            if level.is_exact:
                stand_in = level.stand_ins[at]
                return id(now) == was or (stand_in is not None and statics.same(now, stand_in))
            return type(now) is was or not holds_module(now)
        except Exception:  # as from an `==` that gives no bool
            return False
