"""`flatten` of a structure seen before. The plan is taken from what Flax gave for it."""

from typing import NamedTuple

from compat._graph import flax_graphs
from compat._graph.plans.recent import Recent, UnplannableError, held_by, is_eager, require
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import ROOT, Flat, Layout
from compat_engine.objects.paths import state_paths
from compat_engine.objects.walk import walk
from compat_engine.plan.picking import picker
from compat_engine.plan.planner import Planner


def _is_value(static: object) -> bool:
    """Whether nobody would ask if it is the same object, and not just an equal one."""
    return all(map(_is_value, static)) if type(static) is tuple else type(static) in _VALUES


_VALUES = statics.ATOMS | {float}


class _Plan:
    def __init__(self, node: object) -> None:
        self._planner = Planner(["node"], [ROOT])
        flat = self._planner.walk([node])
        layout = flat.layout
        require(not any(map(jax_adapter.is_ref, flat.leaves)))
        try:
            definition, pairs = flax_graphs.flatten(node)
        except (RuntimeError, TypeError, ValueError) as error:  # `update` takes more than Flax does
            raise UnplannableError from error

        entry_at = {path: index for index, path in state_paths(layout, layout.roots[0]).items()}
        self._paths = tuple(path for path, _ in pairs)
        require(entry_at.keys() == set(self._paths))
        self._pick_state = picker([entry_at[path] for path in self._paths])
        leaves = [leaf for _, leaf in pairs]
        require(all(map(flax_adapter.stands_for, leaves, self._pick_state(flat.objects))))
        # Flax takes a number for state in fewer places than an array.
        self._leaf_types = list(map(type, flat.leaves))

        # A GraphDef refers to static objects, so it serves only nodes that have the very same.
        held = held_by(definition, layout)
        self._pick_statics = picker([n for n, x in enumerate(layout.statics) if not _is_value(x)])
        self._pick_held = picker(
            [
                index
                for index, obj in enumerate(flat.objects)
                if id(obj) in held and not statics.is_frozen(obj)
            ]
        )
        self._referred = self._referred_to(flat)
        is_reusable = not (layout.configured_entries or flax_adapter.EDITED_RECORD)
        self._definition = definition if is_reusable else None

    def _referred_to(self, flat: Flat) -> list[object]:
        return [*self._pick_statics(flat.statics), *self._pick_held(flat.objects)]

    def recognise(self, node: object) -> Flat | None:
        try:
            flat = self._planner.recognise([node])
        except Exception:  # the user's `==`, which Flax would not have called, may raise anything
            return None
        return flat if flat and list(map(type, flat.leaves)) == self._leaf_types else None

    def pairs(self, flat: Flat) -> flax_graphs.Pairs:
        leaves = self._pick_state(flat.objects)
        if not flax_adapter.STATE_HOLDS_VARIABLES:
            leaves = list(map(flax_adapter.state_leaf, leaves))
        return list(zip(self._paths, leaves, strict=True))

    def definition(self, flat: Flat) -> object:
        return (
            self._definition if kinds.identical(self._referred_to(flat), self._referred) else None
        )


class _Match(NamedTuple):
    plan: _Plan
    flat: Flat


_recent = Recent[_Plan]()


class Flattened:
    """A node as Flax flattens it. Each part is worked out only when it is asked for."""

    def __init__(self, node: object) -> None:
        self._node, self._may_plan = node, is_eager()
        self._untried = iter(_recent.plans if self._may_plan else ())
        self._match: _Match | None = None

    def _next_match(self) -> _Match | None:
        for plan in self._untried:
            if flat := plan.recognise(self._node):
                _recent.use(plan)
                self._match = _Match(plan, flat)
                return self._match
        return None

    def missed(self, size: int) -> None:
        """Note a call that no plan served. Any measure of its size tells structures apart."""
        if self._may_plan:
            self._may_plan = False  # a call counts once
            _recent.missed((id(type(self._node)), size), lambda: _Plan(self._node))

    def planned(self) -> Flat | None:
        if match := self._match or self._next_match():
            _recent.served(match.plan)
        return match.flat if match else None

    def layout(self) -> Layout:
        if match := self._match or self._next_match():
            return match.flat.layout
        layout = walk([self._node], ["node"]).layout
        self.missed(len(layout.entries))
        return layout

    def pairs(self) -> flax_graphs.Pairs:
        if match := self._match or self._next_match():
            _recent.served(match.plan)
            return match.plan.pairs(match.flat)
        _, pairs = self._by_flax()
        return pairs

    def definition_and_pairs(self) -> tuple[object, flax_graphs.Pairs]:
        match = self._match or self._next_match()
        while match:
            plan, flat = match
            if (definition := plan.definition(flat)) is not None:
                _recent.served(plan)
                return definition, plan.pairs(flat)
            match = self._next_match()
        return self._by_flax()

    def _by_flax(self) -> tuple[object, flax_graphs.Pairs]:
        definition, pairs = flax_graphs.flatten(self._node)
        self.missed(len(pairs))
        return definition, pairs
