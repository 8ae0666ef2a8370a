"""`update` of a structure seen before, from states that have only values for its Variables."""

import operator
from collections.abc import Sequence

import numpy as np

from compat._graph.plans.planned_flatten import Flattened
from compat._graph.plans.recent import Recent, require
from compat._graph.plans.state_outline import StateOutline
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.changes.write_back import despite_interrupts, set_fields
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat
from compat_engine.objects.paths import state_paths
from compat_engine.plan.picking import picker

_ARRAY_LIKE = (*jax_adapter.ARRAY_CLASSES, np.generic, int, float, complex)
"""By class, since asking JAX would run the code of any other value."""


class _Plan:
    def __init__(self, flat: Flat, states: Sequence[object]) -> None:
        self.layout, self._outline = flat.layout, StateOutline(states)
        paths = state_paths(self.layout, self.layout.roots[0])
        entry_at = {path: index for index, path in paths.items()}
        require(self._outline.position.keys() <= entry_at.keys())
        targets = [entry_at[path] for path in self._outline.position]
        require(all(self.layout.entries[index].kind in kinds.VARIABLES for index in targets))
        self._pick_variables = picker(targets)
        self._pick_leaves = picker(list(self._outline.position.values()))
        leaves = self._pick_leaves(self._outline.gather(states) or [])
        self._has_metadata = any(map(flax_adapter.is_state_leaf, leaves))
        require(not self._has_metadata or all(map(flax_adapter.is_state_leaf, leaves)))
        values = self._values(leaves)
        self._value_types = list(map(type, values))
        require(all(issubclass(cls, _ARRAY_LIKE) for cls in self._value_types))
        require(not any(map(jax_adapter.is_ref, values)))

    def _values(self, leaves: Sequence[object]) -> Sequence[object]:
        return flax_adapter.leaf_values(leaves) if self._has_metadata else leaves

    def write(self, flat: Flat, states: Sequence[object]) -> bool:
        """Writes nothing unless the states are like those that were planned for."""
        if (pool := self._outline.gather(states)) is None:
            return False
        variables, leaves = self._pick_variables(flat.objects), self._pick_leaves(pool)
        values = self._values(leaves)
        if list(map(type, values)) != self._value_types:
            return False
        others = [(x, leaf) for x, leaf in zip(variables, leaves, strict=True) if x is not leaf]
        if not set(map(id, variables)).isdisjoint(map(id, map(operator.itemgetter(1), others))):
            return False  # one write would show in the next

        def write() -> None:
            for variable, leaf in others if self._has_metadata else ():
                flax_adapter.take_metadata(variable, leaf)
            set_fields(variables, flax_adapter.VALUE_FIELD, values)

        despite_interrupts(write)
        return True


_recent = Recent[_Plan]()


def update(node: Flattened, states: Sequence[object]) -> bool:
    """Whether the states were written. If not, nothing was."""
    if (flat := node.planned()) is None:
        return False
    for plan in _recent.plans:
        if plan.layout is flat.layout and plan.write(flat, states):
            _recent.served(plan)
            return True
    _recent.missed(id(flat.layout), lambda: _Plan(flat, states))
    return False
