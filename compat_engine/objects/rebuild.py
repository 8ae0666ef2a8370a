"""Making objects from a layout and leaves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat, Layout, Slot
from compat_engine.objects.walk import walk


def rebuild(layout: Layout, leaves: Sequence[object]) -> Flat:
    """New objects for the whole layout, which belong to the current trace."""
    objects: list[object] = [None] * len(layout.entries)
    for index, leaf in zip(layout.leaves, leaves, strict=True):
        objects[index] = leaf
    construct(layout, objects, range(len(objects)))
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
    construct(
        layout, objects, sorted(index for index in layout.below(*slots) if index not in given)
    )
    return [layout.value(slot, objects) for slot in slots]


def construct(layout: Layout, objects: list[object], indices: Iterable[int]) -> None:
    """Make the objects of these entries, given in ascending order. All others must be there."""
    entries, level = layout.entries, flax_adapter.TraceState()
    pending = [index for index in indices if entries[index].kind is not kinds.LEAF]
    _create(layout, objects, pending, level)
    _complete(layout, objects, reversed(pending))


def _create(layout: Layout, objects: list[object], indices: Iterable[int], level: object) -> None:
    for index in indices:
        entry = layout.entries[index]
        if entry.kind.mutable:
            objects[index] = entry.kind.create(entry.cls, entry.aux, level)
        elif entry.kind is kinds.NEW_REF:  # may be referred to from anywhere
            objects[index] = entry.kind.build(entry.cls, None, (), layout.children(index, objects))


def _complete(layout: Layout, objects: list[object], indices: Iterable[int]) -> None:
    for index in indices:
        entry = layout.entries[index]
        children = layout.children(index, objects)
        if entry.kind.mutable:
            entry.kind.fill(objects[index], entry.aux, entry.order, children)
        elif entry.kind is not kinds.NEW_REF:
            objects[index] = entry.kind.build(entry.cls, entry.aux, entry.order, children)


class Blueprint:
    """`construct` for the same entries many times. Modules and dicts start as copies."""

    def __init__(self, layout: Layout, indices: Iterable[int]) -> None:
        self._layout, self._others = layout, list[int]()
        self._copies: list[tuple[int, Callable[[object], object]]] = []
        self._dicts: list[tuple[int, dict[object, object]]] = []
        self._steps: list[tuple[int, bool, list[tuple[object, Slot]] | None]] = []
        nothing = [None] * len(layout.entries)
        for index in indices:
            entry = layout.entries[index]
            items = dict(zip(entry.order, layout.children(index, nothing), strict=True))
            if entry.kind is kinds.MODULE:
                self._copies.append((index, flax_adapter.module_maker(entry.cls, entry.aux, items)))
            elif entry.cls is dict:
                self._dicts.append((index, items))
            else:
                if entry.kind is not kinds.LEAF:
                    self._others.append(index)
                    self._steps.append((index, False, None))
                continue
            slots = zip(entry.order, entry.ordered_slots, strict=True)
            self._steps.append((index, entry.cls is dict, [(k, s) for k, s in slots if s >= 0]))
        self._steps.reverse()

    def construct(self, objects: list[Any]) -> None:
        level = flax_adapter.TraceState()
        for index, make in self._copies:
            objects[index] = make(level)
        for index, items in self._dicts:
            objects[index] = items.copy()
        _create(self._layout, objects, self._others, level)
        for index, is_dict, children in self._steps:
            if children is None:
                _complete(self._layout, objects, (index,))
                continue
            items = objects[index] if is_dict else objects[index].__dict__
            for key, slot in children:
                items[key] = objects[slot]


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
