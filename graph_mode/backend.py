"""The graph backend, without graph updates (shared mode) and with them (legacy mode)."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NoReturn

import jax

from compat_engine.adapters import flax as flax_adapter
from compat_engine.backend import Backend, Placement
from compat_engine.changes.changes import Changes
from compat_engine.objects.layout import Flat, Layout
from compat_engine.prefixes.assignment import Assignment, Conflict
from compat_engine.prefixes.specs import Prefix, Rule, Spec
from graph_mode import aliasing_check, filters, placement, tree_state
from tree_mode import no_aliases, no_structure_updates, prefix_trees


class GraphBackend(Backend):
    """Shared references and cycles are kept."""

    def check_inputs(self, layout: Layout) -> None:
        """Every graph is allowed."""

    def check_node(self, find_layout: Callable[[], Layout]) -> None:
        """Every graph is allowed."""

    def check_prefix(self, prefix: Prefix) -> None:
        tree_state.refuse_modules(prefix)

    def refuse_conflict(self, conflict: Conflict) -> NoReturn:
        aliasing_check.refuse(conflict)

    def build_prefix(
        self, flat: Flat, chosen: Mapping[int, Spec], rule_below: Callable[[int], Rule]
    ) -> object:
        return tree_state.build(flat, chosen, rule_below)

    def flax_switches(self) -> AbstractContextManager[None]:
        return flax_adapter.legacy_switches()


class SharedBackend(GraphBackend):
    """Half way to tree mode: it takes on those of its rules that are not about sharing."""

    name = "shared"

    def check_changes(self, changes: Changes) -> None:
        no_structure_updates.check(changes, self.name)
        no_aliases.check_returned_inputs(changes, self.name)

    def check_replacements(self, changes: Changes) -> None:
        no_structure_updates.check_replacements(changes, self.name)

    def check_prefix(self, prefix: Prefix) -> None:
        super().check_prefix(prefix)
        prefix_trees.refuse_filters(prefix, self.name)


class LegacyBackend(GraphBackend):
    """What Flax's transforms have always done."""

    name = "legacy"

    def check_changes(self, changes: Changes) -> None:
        """Every change is kept."""

    def check_replacements(self, changes: Changes) -> None:
        """So is every replacement."""

    def default_wrt(self) -> Rule:
        return filters.PARAMS

    def backward_rule_takes_states(self) -> bool:
        return True

    def placement(self, prefixes: Assignment, mesh: jax.sharding.Mesh | None = None) -> Placement:
        return placement.of(prefixes, mesh)

    def keeps_closed_functions(self) -> bool:
        return False

    def splits_rngs_in_place(self) -> bool:
        return True

    def carry_may_replace_variables(self) -> bool:
        return True


SHARED, LEGACY = SharedBackend(), LegacyBackend()
