"""Making objects from a layout and leaves."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Entry, Flat, Layout, Slot
from compat_engine.objects.walk import walk


class _Blueprint:
    """How to make the objects of some entries, given in ascending order. It can be used again."""

    def __init__(self, layout: Layout, indices: Iterable[int]) -> None:
        entries, self._statics = layout.entries, layout.statics
        variables: list[tuple[int, Slot, type, dict[str, object]]] = []
        self._modules: list[tuple[int, flax_adapter.ModuleMaker]] = []
        self._others: list[tuple[int, Entry]] = []
        self._fillings: list[tuple[int, Entry, list[tuple[object, Slot]] | None]] = []
        for index in indices:
            if (kind := (entry := entries[index]).kind) is kinds.LEAF:
                continue
            slots = entry.ordered_slots
            if kind is kinds.MODULE:
                values = [self._statics[~slot] if slot < 0 else None for slot in slots]
                items = zip(entry.order, values, strict=True)
                self._modules.append(
                    (index, flax_adapter.module_maker(entry.cls, entry.aux, items))
                )
                children = [pair for pair in zip(entry.order, slots, strict=True) if pair[1] >= 0]
                self._fillings.append((index, entry, children))
            elif (
                kind is kinds.VARIABLE
                and slots[0] >= 0
                and entries[slots[0]].kind is kinds.LEAF
                and all(map(statics.is_value, entry.aux.values()))
            ):
                variables.append((index, slots[0], entry.cls, entry.aux))
            else:
                self._others.append((index, entry))
                if kind is not kinds.NEW_REF:
                    self._fillings.append((index, entry, None))
        self._fillings.reverse()
        self._variables = list(zip(*variables, strict=True)) or [()] * 4
        """By column, the usual ones, which hold one array and are complete at once."""

    def construct(self, objects: list[Any]) -> None:
        """The objects of all other entries must be there."""
        level, (indices, leaves, classes, metadata) = flax_adapter.TraceState(), self._variables
        made = flax_adapter.new_variables(classes, metadata, [objects[at] for at in leaves], level)
        for index, variable in zip(indices, made, strict=True):
            objects[index] = variable
        for index, make in self._modules:
            objects[index] = make(level)
        for index, entry in self._others:
            if entry.kind.mutable:
                objects[index] = entry.kind.create(entry.cls, entry.aux, level)
            elif entry.kind is kinds.NEW_REF:  # may be referred to from anywhere
                objects[index] = self._build(entry, objects)
        for index, entry, attributes in self._fillings:
            if attributes is not None:
                fields = objects[index].__dict__
                for name, slot in attributes:
                    fields[name] = objects[slot]
            elif entry.kind.mutable:
                children = self._children(entry, objects)
                entry.kind.fill(objects[index], entry.aux, entry.order, children)
            else:
                objects[index] = self._build(entry, objects)

    def _children(self, entry: Entry, objects: list[object]) -> list[object]:
        values = self._statics
        return [objects[slot] if slot >= 0 else values[~slot] for slot in entry.ordered_slots]

    def _build(self, entry: Entry, objects: list[object]) -> object:
        return entry.kind.build(entry.cls, entry.aux, entry.order, self._children(entry, objects))


def construct(layout: Layout, objects: list[object], indices: Iterable[int]) -> None:
    """Make the objects of these entries, given in ascending order. All others must be there."""
    _Blueprint(layout, indices).construct(objects)


def rebuild(layout: Layout, leaves: Sequence[object]) -> Flat:
    """New objects for the whole layout, which belong to the current trace."""
    objects: list[object] = [None] * len(layout.entries)
    for index, leaf in zip(layout.leaves, leaves, strict=True):
        objects[index] = leaf
    layout.derived(_Blueprint, range(len(objects))).construct(objects)
    return Flat(layout, objects, leaves, layout.statics)


def rebuild_around(flat: Flat, given: Mapping[int, object]) -> list[Any]:
    """The object of each entry made anew, except for those given. Leaves are shared."""
    objects = [given.get(index, obj) for index, obj in enumerate(flat.objects)]
    construct(flat.layout, objects, (i for i in range(len(objects)) if i not in given))
    return objects


def rebuild_below(layout: Layout, slots: Sequence[Slot], given: Mapping[int, object]) -> list[Any]:
    """New objects for these slots. `given` has every leaf below them, and perhaps other entries."""
    objects: list[object] = [None] * len(layout.entries)
    for index, obj in given.items():
        objects[index] = obj
    below = layout.derived(sorted_below, *slots)
    missing = tuple(itertools.filterfalse(given.__contains__, below))
    layout.derived(_Blueprint, missing).construct(objects)
    return [layout.value(slot, objects) for slot in slots]


def sorted_below(layout: Layout, *slots: Slot) -> list[int]:
    return sorted(layout.below(*slots))


def roots_of(flat: Flat) -> list[Any]:
    return [flat.layout.value(slot, flat.objects) for slot in flat.layout.roots]


def with_new_containers(layout: Layout, slot: Slot, objects: Sequence[object]) -> object:
    """The value in new plain containers, as a result is. Its modules and Variables stay."""
    renewed = list(objects)
    construct(layout, renewed, sorted(layout.plain_containers(slot)))
    return layout.value(slot, renewed)


def with_states_copied(result: object) -> object:
    """So that control flow hands a `State` on by value, as on the releases where it is a copy."""
    flat = walk([result], ["result"])
    layout = flat.layout
    nodes = dict.fromkeys(layout.outermost_nodes(layout.roots[0]))
    kept = [index for index in nodes if not layout.is_in_state(index)]
    if len(kept) == len(nodes):
        return result
    given = {index: flat.objects[index] for index in layout.below(*kept)}
    return layout.value(layout.roots[0], rebuild_around(flat, given))
