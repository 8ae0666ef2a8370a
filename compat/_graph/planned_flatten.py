"""`flatten` of a structure seen before. The plan is taken from what Flax gave for it."""

from typing import NamedTuple

from compat._graph import flax_graphs
from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import ROOT, Flat, Layout
from compat_engine.objects.paths import state_paths
from compat_engine.objects.walk import walk
from compat_engine.plan.picking import picker
from compat_engine.plan.recent import Recent, UnplannableError, held_by, require
from compat_engine.plan.shared import SharedPlan


class _Plan:
    def __init__(self, node: object) -> None:
        flat = walk([node], ["node"])
        layout = flat.layout
        require(not any(map(jax_adapter.is_ref, flat.leaves)))
        self._shared = SharedPlan([node], flat, [ROOT])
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

        # A GraphDef may refer to containers, and then serves only nodes that have the very same.
        held = held_by(definition)
        self._pick_held = picker(
            [
                index
                for index, obj in enumerate(flat.objects)
                if id(obj) in held and not statics.is_frozen(obj)
            ]
        )
        self._held = self._pick_held(flat.objects)
        is_reusable = not (layout.configured_entries or flax_adapter.EDITED_RECORD)
        self._definition = definition if is_reusable else None

    def recognise(self, node: object) -> Flat | None:
        flat = self._shared.recognise([node])
        return flat if flat and list(map(type, flat.leaves)) == self._leaf_types else None

    def pairs(self, flat: Flat) -> flax_graphs.Pairs:
        leaves = self._pick_state(flat.objects)
        if not flax_adapter.STATE_HOLDS_VARIABLES:
            leaves = list(map(flax_adapter.state_leaf, leaves))
        return list(zip(self._paths, leaves, strict=True))

    def definition(self, flat: Flat) -> object:
        is_own = kinds.identical(self._pick_held(flat.objects), self._held)
        return self._definition if is_own else None


class _Match(NamedTuple):
    plan: _Plan
    flat: Flat


_recent = Recent[_Plan]()


class Flattened:
    """A node as Flax flattens it. Each part is worked out only when it is asked for."""

    def __init__(self, node: object) -> None:
        self._node = node
        self._may_plan = not (access.thread.listener or jax_adapter.is_tracing())  # or it runs once
        self._untried = iter(_recent.plans if self._may_plan else ())
        self._match: _Match | None = None

    def _next_match(self) -> _Match | None:
        for plan in self._untried:
            if flat := plan.recognise(self._node):
                _recent.use(plan)
                self._match = _Match(plan, flat)
                return self._match
        return None

    def _missed(self, size: int) -> None:
        """Note a call that no plan served. Any measure of its size tells structures apart."""
        if self._may_plan:
            self._may_plan = False  # a call counts once
            _recent.missed((id(type(self._node)), size), lambda: _Plan(self._node))

    def layout(self) -> Layout:
        if match := self._match or self._next_match():
            _recent.served(match.plan)
            return match.flat.layout
        layout = walk([self._node], ["node"]).layout
        self._missed(len(layout.entries))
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
        self._missed(len(pairs))
        return definition, pairs
