"""Keeping sharding annotations in step with the axis that a transform removes and adds."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import PrefixError
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Flat, Layout
from compat_engine.prefixes.assignment import Assignment

PARTITION_NAME: str = flax_adapter.nnx.PARTITION_NAME
_Spec = jax.sharding.PartitionSpec


class _Stripped(NamedTuple):
    """A Variable that lost an axis, with its metadata before and after."""

    variable: object
    axis: int
    outside: dict[str, object]
    inside: dict[str, object]


def is_axis(prefix: object) -> bool:
    return isinstance(prefix, (int, np.integer)) and not isinstance(prefix, bool)


def _like(annotation: Any, entries: list[object]) -> object:
    return _Spec(*entries) if isinstance(annotation, _Spec) else type(annotation)(entries)


def _variables_with(layout: Layout, keys: frozenset[str] | None, first: int) -> list[int]:
    """Those with any of these keys in their metadata, or else all."""
    entries = enumerate(layout.entries[first:], first)
    variables = ((index, entry.aux) for index, entry in entries if entry.kind in kinds.VARIABLES)
    return [index for index, items in variables if keys is None or not keys.isdisjoint(items)]


class AxisAnnotations:
    """Works on the Variables inside the trace, which do not have the mapped axis."""

    def __init__(self, transform_metadata: Mapping[str, object] | None) -> None:
        others = dict(transform_metadata or {})
        self.is_named = PARTITION_NAME in others
        self.name = others.pop(PARTITION_NAME, None)
        self.entries = dict.fromkeys(flax_adapter.SHARDING_KEYS, self.name) | others
        """For each metadata key that has one entry per axis, the entry of this axis."""

    def _mapped(self, flat: Flat, prefixes: Assignment, first: int) -> list[tuple[int, Any, int]]:
        """The Variables to annotate, from the entry `first` on, each with its axis."""
        keys = None if self.is_named else frozenset(self.entries)
        indices = flat.layout.derived(_variables_with, keys, first)
        return [
            (i, flat.objects[i], prefixes.specs[i]) for i in indices if is_axis(prefixes.specs[i])
        ]

    def _annotations(
        self, variable: object, axis: int
    ) -> Iterator[tuple[str, list[object], int, int]]:
        """Each annotation with the Variable's rank, and the axis counted from the front."""
        leaves = jax.tree.leaves(flax_adapter.raw_value(variable))
        rank = max(map(np.ndim, leaves), default=0)
        for key, annotation in list(flax_adapter.metadata(variable).items()):
            if key in self.entries and isinstance(annotation, (tuple, list, _Spec)):
                yield key, list(annotation), rank, axis if axis >= 0 else axis % (rank + 1)

    @staticmethod
    def _set(variable: object, key: str, entries: list[object]) -> None:
        items = flax_adapter.metadata(variable)
        flax_adapter.set_metadata(variable, items | {key: _like(items[key], entries)})

    def strip(self, inner: Flat, prefixes: Assignment) -> list[_Stripped]:
        stripped = []
        for index, variable, axis in self._mapped(inner, prefixes, 0):
            for key, entries, rank, at in self._annotations(variable, axis):
                expected, counts_axis = self.entries[key], len(entries) > max(rank, at)
                if expected is not None and counts_axis and entries[at] not in (expected, None):
                    raise PrefixError(
                        f"`transform_metadata` names axis {axis} {expected!r}, but "
                        f"`{inner.layout.name(index)}` has {key}={tuple(entries)}. Use the name "
                        "that the axis was given when the Variable was stacked."
                    )
                if counts_axis or (expected is not None and entries[at : at + 1] == [expected]):
                    self._set(variable, key, entries[:at] + entries[at + 1 :])
            if self.is_named:
                variable.remove_axis(axis, self.name)
            inside = statics.copy_containers(flax_adapter.metadata(variable))
            stripped.append(_Stripped(variable, axis, inner.layout.entries[index].aux, inside))
        return stripped

    def restore(self, stripped: list[_Stripped]) -> None:
        for variable, axis, outside, inside in stripped:
            now = dict(flax_adapter.metadata(variable))
            self._add(variable, axis)
            items = dict(flax_adapter.metadata(variable))
            for key in now.keys() & inside.keys() & outside.keys():
                if statics.same(now[key], inside[key]):
                    items[key] = outside[key]
            flax_adapter.set_metadata(variable, items)

    def add(self, after: Flat, prefixes: Assignment, first_new: int) -> bool:
        """Annotate the new Variables. Returns whether there were any to annotate."""
        mapped = self._mapped(after, prefixes, first_new)
        for _, variable, axis in mapped:
            self._add(variable, axis)
        return bool(mapped)

    def _counts_axis(self, entries: list[object], rank: int, added: object) -> bool:
        if added is None and self.is_named:
            return len(entries) == rank + 1
        return len(entries) > rank and (added is None or added in entries)

    def _add(self, variable: Any, axis: int) -> None:
        for key, entries, rank, at in self._annotations(variable, axis):
            added = self.entries[key]
            if self._counts_axis(entries, rank, added):
                continue
            if entries or added is not None:
                entries += [None] * (max(rank, at) - len(entries))
                self._set(variable, key, [*entries[:at], added, *entries[at:]])
        if self.is_named:
            variable.add_axis(axis, self.name)
