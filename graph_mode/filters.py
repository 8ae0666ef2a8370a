"""Flax's prefix filters (`StateAxes`, `StateSharding`, any `PrefixMapping`) as rules."""

from collections.abc import Iterable
from typing import Any

from tree_mode import flax_adapter
from tree_mode.errors import PrefixError
from tree_mode.paths import Path
from tree_mode.prefixes import FirstMatch, Rule

nnx = flax_adapter.nnx


class FilterRule(Rule):
    restarts = True

    def __init__(self, mapping: Any) -> None:
        self.mapping, self.legacy_name = mapping, type(mapping).__name__
        self.table = None
        if type(mapping) in (nnx.StateAxes, nnx.StateSharding):
            values = mapping.axes if type(mapping) is nnx.StateAxes else mapping.shardings
            self.table = FirstMatch(zip(mapping.filters, values, strict=True))

    def is_stable(self, path: Path) -> bool:
        return self.table is not None and self.table.is_stable(path)

    def choose(self, path: Path, state: Any) -> Any:
        if self.table:
            return self.table.choose(path, state)
        return self.mapping.map_prefix(path, state)

    def choose_plain(self, path: Path, leaf: Any) -> Any:
        raise PrefixError(
            f"Cannot use {self.legacy_name} on non-graph nodes. Give the array a plain prefix."
        )

    def choices(self) -> Iterable[Any]:
        return self.table.choices() if self.table else ()


def as_rule(value: Any) -> Rule | None:
    is_filter = isinstance(value, (flax_adapter.PrefixMapping, nnx.DiffState))
    return FilterRule(value) if is_filter else None
