"""Flax's filters as rules: `StateAxes`, any other `PrefixMapping`, and the default of `grad`."""

from collections.abc import Iterable
from typing import Any

from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import PrefixError
from compat_engine.objects.paths import Path
from compat_engine.prefixes.rules import Differentiated, FirstMatch
from compat_engine.prefixes.specs import Rule, Spec

nnx = flax_adapter.nnx
_BY_TABLE = nnx.StateAxes.map_prefix, nnx.StateSharding.map_prefix


class FilterRule(Rule):
    restarts = True

    def __init__(self, mapping: Any) -> None:
        self.mapping, self.legacy_name = mapping, type(mapping).__name__
        self.table = None
        if getattr(type(mapping), "map_prefix", None) in _BY_TABLE:
            values = mapping.axes if isinstance(mapping, nnx.StateAxes) else mapping.shardings
            self.table = FirstMatch(zip(mapping.filters, values, strict=True))

    def is_stable(self, path: Path) -> bool:
        return self.table is not None and self.table.is_stable(path)

    def choose(self, path: Path, state: object) -> Spec:
        if self.table:
            return self.table.choose(path, state)
        return self.mapping.map_prefix(path, state)

    def choose_plain(self, path: Path, leaf: object) -> Spec:
        raise PrefixError(
            f"Cannot use {self.legacy_name} on non-graph nodes. Give the array a plain prefix."
        )

    def choices(self) -> Iterable[Spec]:
        return self.table.choices() if self.table else ()


def as_rule(value: object) -> Rule | None:
    is_filter = isinstance(value, (flax_adapter.PrefixMapping, nnx.DiffState))
    return FilterRule(value) if is_filter else None


def _is_param_or_bare(path: Path, state: object) -> bool:
    """A Variable that no module holds is differentiated whatever its type, as in Flax."""
    return not path or isinstance(state, nnx.Param)


PARAMS = Differentiated(_is_param_or_bare, restarts=True, is_by_class=True)
"""In legacy mode the gradient of a module is a `State` of its parameters."""
