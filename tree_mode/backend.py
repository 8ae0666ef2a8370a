"""The tree backend."""

from collections.abc import Callable, Mapping
from typing import NoReturn

from compat_engine.backend import Backend
from compat_engine.changes.changes import Changes
from compat_engine.objects.layout import Flat, Layout
from compat_engine.prefixes.assignment import Conflict
from compat_engine.prefixes.specs import Prefix, Rule, Spec
from tree_mode import no_aliases, no_structure_updates, prefix_trees


class TreeBackend(Backend):
    """Arguments and results are trees, and only arrays and Variables may change."""

    name = "tree"

    def check_inputs(self, layout: Layout) -> None:
        no_aliases.check_inputs(layout)

    def check_node(self, find_layout: Callable[[], Layout]) -> None:
        no_aliases.check_inputs(find_layout())

    def check_changes(self, changes: Changes) -> None:
        no_structure_updates.check(changes, self.name)
        no_aliases.check_returned_inputs(changes, self.name)
        no_aliases.check_outputs(changes)

    def check_replacements(self, changes: Changes) -> None:
        no_structure_updates.check_replacements(changes, self.name)

    def check_prefix(self, prefix: Prefix) -> None:
        prefix_trees.refuse_filters(prefix, self.name)

    def refuse_conflict(self, conflict: Conflict) -> NoReturn:
        no_aliases.refuse_conflict(conflict)

    def build_prefix(
        self, flat: Flat, chosen: Mapping[int, Spec], rule_below: Callable[[int], Rule]
    ) -> object:
        return prefix_trees.build(flat, chosen, rule_below)


TREE = TreeBackend()
