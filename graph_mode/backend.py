"""The two graph backends. Each lifts some of the tree backend's rules."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from graph_mode.tree_state import TreeState
from tree_mode import flax_adapter
from tree_mode.backend import Backend
from tree_mode.changes import Changes
from tree_mode.errors import PrefixError
from tree_mode.layout import Flat, Layout
from tree_mode.paths import state_paths
from tree_mode.prefixes import Prefix, Rule
from tree_mode.rebuild import rebuild_around


class SharedBackend(Backend):
    """Shared mode: references and cycles are kept, but the structure cannot change."""

    name = "shared"
    graph = True

    def flax_switches(self) -> AbstractContextManager[None]:
        return flax_adapter.legacy_switches()

    def check_inputs(self, layout: Layout) -> None:
        pass

    def check_outputs(self, changes: Changes) -> None:
        pass

    def check_prefix(self, prefix: Prefix) -> None:
        _refuse_modules(prefix)
        super().check_prefix(prefix)

    def build_prefix(
        self, flat: Flat, chosen: Mapping[int, Any], rule_below: Callable[[int], Rule]
    ) -> Any:
        layout, given = flat.layout, dict(chosen)
        for index in layout.outermost_nodes(layout.roots[0]):
            table = {path: chosen[state] for state, path in state_paths(layout, index).items()}
            given[index] = TreeState(table, rule_below(index))
        return layout.value(layout.roots[0], rebuild_around(flat, given))


class LegacyBackend(SharedBackend):
    """Legacy mode: every change to the arguments is kept."""

    name = "legacy"
    graph_updates = True

    def check_changes(self, changes: Changes) -> None:
        pass

    def check_prefix(self, prefix: Prefix) -> None:
        _refuse_modules(prefix)


def _refuse_modules(prefix: Prefix) -> None:
    if prefix.foreign_modules:
        raise PrefixError(
            f"`{prefix.option}` holds a {prefix.foreign_modules[0]}. Graph nodes are not allowed "
            "as prefixes in graph mode: build it with `compat.prefix(module, {filter: prefix})`."
        )


SHARED, LEGACY = SharedBackend(), LegacyBackend()
