"""Making objects from a layout and leaves."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tree_mode import flax_adapter, kinds
from tree_mode.layout import Flat, Layout, Slot
from tree_mode.walk import walk


def rebuild(layout: Layout, leaves: Sequence[Any]) -> Flat:
    """New objects for the whole layout, which belong to the current trace."""
    objects: list[Any] = [None] * len(layout.entries)
    for index, leaf in zip(layout.leaves, leaves, strict=True):
        objects[index] = leaf
    construct(layout, objects, range(len(objects)))
    return Flat(layout, objects, leaves)


def rebuild_around(flat: Flat, given: Mapping[int, Any]) -> list[Any]:
    """The object of each entry made anew, except for those given. Leaves are shared."""
    objects = [given.get(index, obj) for index, obj in enumerate(flat.objects)]
    construct(flat.layout, objects, (i for i in range(len(objects)) if i not in given))
    return objects


def rebuild_below(layout: Layout, slots: Sequence[Slot], given: Mapping[int, Any]) -> list[Any]:
    """New objects for these slots. `given` has every leaf below them, and perhaps other entries."""
    objects: list[Any] = [None] * len(layout.entries)
    for index, obj in given.items():
        objects[index] = obj
    construct(
        layout, objects, sorted(index for index in layout.below(*slots) if index not in given)
    )
    return [layout.value(slot, objects) for slot in slots]


def construct(layout: Layout, objects: list[Any], indices: Iterable[int]) -> None:
    """Make the objects of these entries, given in ascending order. All others must be there."""
    entries, level = layout.entries, flax_adapter.TraceState()
    pending = [index for index in indices if entries[index].kind is not kinds.LEAF]
    for index in pending:
        entry = entries[index]
        if entry.kind.mutable:
            objects[index] = entry.kind.create(entry.cls, entry.aux, level)
        elif entry.kind is kinds.NEW_REF:  # may be referred to from anywhere
            objects[index] = entry.kind.build(entry.cls, None, (), layout.children(index, objects))
    for index in reversed(pending):
        entry = entries[index]
        children = layout.children(index, objects)
        if entry.kind.mutable:
            entry.kind.fill(objects[index], entry.aux, entry.order, children)
        elif entry.kind is not kinds.NEW_REF:
            objects[index] = entry.kind.build(entry.cls, entry.aux, entry.order, children)


def roots_of(flat: Flat) -> list[Any]:
    return [flat.layout.value(slot, flat.objects) for slot in flat.layout.roots]


def with_states_copied(result: Any) -> Any:
    """So that control flow hands a `State` on by value, as on the releases where it is a copy."""
    flat = walk([result], ["result"])
    layout = flat.layout
    nodes = dict.fromkeys(layout.outermost_nodes(layout.roots[0]))
    kept = [index for index in nodes if not layout.is_in_state(index)]
    if len(kept) == len(nodes):
        return result
    given = {index: flat.objects[index] for index in layout.below(*kept)}
    return layout.value(layout.roots[0], rebuild_around(flat, given))
