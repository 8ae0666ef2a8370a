"""`merge` of a `GraphDef` seen before. The plan is taken from what Flax built for it."""

from collections.abc import Sequence

from compat._graph import flax_graphs
from compat._graph.plans.recent import Recent, held_by, is_eager, require
from compat._graph.plans.state_outline import StateOutline
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds
from compat_engine.objects.layout import Layout
from compat_engine.objects.paths import state_paths
from compat_engine.objects.rebuild import Blueprint
from compat_engine.objects.walk import walk
from compat_engine.plan.picking import picker
from compat_engine.plan.shape import distinct


class _Plan:
    def __init__(self, definition: object, states: Sequence[object], node: object) -> None:
        self.definition, self._states = definition, StateOutline(states)
        flat, pool = walk([node], ["node"]), self._states.gather(states) or []
        self.layout = layout = flat.layout
        require(not (layout.configured_entries or any(map(jax_adapter.is_ref, flat.leaves))))

        # Each object of the result is a leaf of the states, or is in the GraphDef, or is new.
        paths = state_paths(layout, layout.roots[0])
        require(set(paths.values()) == self._states.position.keys())
        self._given = {index: self._states.position[path] for index, path in paths.items()}
        for index, at in self._given.items():
            require(flax_adapter.is_merged_from(pool[at], flat.objects[index]))
        variables = [index for index in paths if layout.entries[index].kind is not kinds.LEAF]
        self._pick_variables = picker([self._given[index] for index in variables])
        self._value_types = list(map(type, flax_adapter.leaf_values(self._pick_variables(pool))))
        for index in variables:  # or the mode's rule would have to look into their values
            entry = layout.entries[index]
            require(entry.kind is kinds.VARIABLE and entry.slots[0] in layout.leaf_numbers)

        held = held_by(definition)
        held_by(layout)
        require(all(id(layout.statics[at]) in held for at in layout.configs))
        rest = [i for i in range(len(layout.entries)) if layout.holder(i) not in self._given]
        self._kept: list[object] = [None] * len(layout.entries)
        for index in rest:
            if id(flat.objects[index]) in held:
                self._kept[index] = flat.objects[index]
        self._blueprint = Blueprint(layout, (i for i in rest if self._kept[i] is None))

    def build(self, states: Sequence[object]) -> object:
        """None unless the states are like those that were planned for."""
        if (pool := self._states.gather(states)) is None:
            return None
        variables = self._pick_variables(pool)
        value_types = list(map(type, flax_adapter.leaf_values(variables)))
        if value_types != self._value_types or not distinct(variables):
            return None
        if flax_adapter.MERGE_COPIES:
            pool = list(map(flax_adapter.as_merged, pool))
        objects = self._kept.copy()
        for index, at in self._given.items():
            objects[index] = pool[at]
        self._blueprint.construct(objects)
        return objects[self.layout.roots[0]]


_recent = Recent[_Plan]()


def merge(
    definition: object, states: Sequence[object], recreate_variables: bool
) -> tuple[object, Layout | None]:
    """The new node, and its layout if that is known."""
    may_plan = is_eager()
    for plan in _recent.plans if may_plan else ():
        if plan.definition is definition and (node := plan.build(states)) is not None:
            _recent.served(plan)
            return node, plan.layout
    node = flax_graphs.merge(definition, states, recreate_variables)
    if may_plan and recreate_variables:
        _recent.missed(id(definition), lambda: _Plan(definition, states, node))
    return node, None
