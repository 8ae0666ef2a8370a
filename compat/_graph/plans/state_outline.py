"""Reading the leaves of states whose keys are known."""

from collections.abc import Sequence
from typing import Any

from compat._graph.plans.recent import require
from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects.paths import Path

_MAPPINGS = (dict, flax_adapter.State)


class StateOutline:
    """The keys of some states, and the types of their leaves. No path may come twice."""

    def __init__(self, states: Sequence[object]) -> None:
        self._mappings: list[tuple[int, int]] = []
        self._keys: list[object] = []
        self.position: dict[Path, int] = {}
        """Where `gather` puts each leaf."""
        pool: list[tuple[Path, Any]] = [((), state) for state in states]
        for at, (path, value) in enumerate(pool):
            if type(value) in _MAPPINGS:
                items = dict(flax_adapter.state_items(value))
                require(items or not path)
                self._mappings.append((at, len(items)))
                self._keys += items
                pool += [((*path, key), item) for key, item in items.items()]
            else:
                require(path and self.position.setdefault(path, at) == at)
        self._types, self._count = [type(value) for _, value in pool], len(states)

    def gather(self, states: Sequence[Any]) -> list[Any] | None:
        """All mappings and leaves in one list, if the states have these keys and types."""
        pool, types = list(states), self._types
        if len(pool) != self._count:
            return None
        keys: list[object] = []
        for at, size in self._mappings:
            items = pool[at]
            if type(items) is not dict:
                if type(items) is not types[at]:
                    return None
                items = items.raw_mapping
            if len(items) != size:
                return None
            keys += items
            pool += items.values()
        return pool if keys == self._keys and list(map(type, pool)) == types else None
