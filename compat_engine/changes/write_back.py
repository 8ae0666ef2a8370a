"""Applying changes to the caller's objects. Every check comes before the first write."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from compat_engine.adapters import flax as flax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.changes.destinations import Destinations
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat
from compat_engine.objects.rebuild import construct
from compat_engine.plan import native

_VALUE = flax_adapter.VALUE_FIELD


def _with_callers_configs(changes: Changes, flat: Flat) -> Changes:
    """The trace may have been made with equal configs of other objects, which must not leak."""
    values = list(changes.after.statics)
    for at, source in changes.destinations.configs:
        values[at] = flat.statics[source]
    return dataclasses.replace(changes, after=dataclasses.replace(changes.after, statics=values))


def write_back(
    flat: Flat, changes: Changes, values: Sequence[object], with_result: bool = True
) -> tuple[Any, Sequence[Any]]:
    """Returns the function's result, and the object of each entry afterwards."""
    destinations = changes.destinations
    destinations.targets.check(flat)
    if destinations.configs:
        changes = _with_callers_configs(changes, flat)
    objects, after = flat.objects, changes.after
    if destinations.is_simple:
        result = values[-1] if changes.new_leaves else after.value(changes.result, objects)
        if changes.writes:
            _write_variables(flat, destinations, values)
        return result, objects
    objects = [*objects, *[None] * (len(after.entries) - len(objects))]
    for index, value in zip(changes.new_leaves, values[len(changes.writes) :], strict=True):
        objects[index] = value
    for number, leaf in destinations.nested:
        objects[leaf] = values[number]
    new = destinations.new
    if not with_result:
        new = sorted(set(after.below(*changes.before.roots)).intersection(new))
    construct(after, objects, new)
    in_place = [index for index in destinations.steps if index not in destinations.replaced]
    own = {i: kind.split(objects[i]) for i in in_place if (kind := after.entries[i].kind).mutable}

    undoings = [after.entries[i].kind.undoing(objects[i]) for i in in_place]

    def write() -> None:
        _redo(changes, destinations, objects, own)
        _write_variables(flat, destinations, values)

    def undo() -> None:
        for undoing in undoings:
            undoing()

    try:
        despite_interrupts(write)
    except Exception:  # as from the user's code that builds a pytree node
        despite_interrupts(undo)
        raise
    return after.value(changes.result, objects), objects


def salvage(flat: Flat, changes: Changes, values: Sequence[object]) -> None:
    """After a write-back has failed. The old state was donated, so only the new one is left."""
    try:
        write_back(flat, changes, values, with_result=False)
    except Exception:  # a part of the model itself cannot be built
        _write_variables(flat, changes.destinations, values)


def _write_variables(flat: Flat, destinations: Destinations, values: Sequence[object]) -> None:
    """Those that only get another array: all or none. `flat` keeps the old arrays meanwhile."""
    variables = destinations.pick_variables(flat.objects)
    try:
        set_fields(variables, _VALUE, destinations.pick_values(values))
    except BaseException:
        with contextlib.suppress(Exception):  # it may fail again, but only where it got no further
            set_fields(variables, _VALUE, destinations.pick_old_values(flat.objects))
        raise


def despite_interrupts(action: Callable[[], object]) -> None:
    """After Ctrl-C, or an exit from a signal handler, the action is run again to its end."""
    try:
        action()
    except (KeyboardInterrupt, SystemExit):
        despite_interrupts(action)
        raise


def _set_fields(objects: Sequence[object], name: str, values: Sequence[object], /) -> None:
    """No bytecode runs between two writes, and so no signal handler."""
    deque(map(object.__setattr__, objects, itertools.repeat(name), values), maxlen=0)


set_fields = native.extension.set_fields if native.IS_IN_USE else _set_fields


def _redo(
    changes: Changes, destinations: Destinations, objects: list[object], own: dict[int, kinds.Parts]
) -> None:
    """`own` has what the objects held before, so that this can be started over at any point."""
    before, after = changes.before, changes.after
    for index in destinations.steps:
        entry, obj = after.entries[index], objects[index]
        children = after.children(index, objects)
        if index in destinations.replaced:
            objects[index] = entry.kind.build(entry.cls, entry.aux, entry.order, children)
            continue
        aux, order = entry.aux, entry.order
        if index in own:  # the layout's static values are equal to the caller's, not the same
            own_aux, own_order, own_values = own[index]
            merged = dict(zip(own_order, own_values, strict=True))
            for key, slot, child in zip(order, entry.ordered_slots, children, strict=True):
                if slot >= 0 or ~slot >= len(before.statics):
                    merged[key] = child
            if index not in changes.edits:
                aux, order = own_aux, own_order
            children = [merged[key] for key in order]
        entry.kind.fill(obj, aux, order, children)
        if type(obj) is not entry.cls:
            object.__setattr__(obj, "__class__", entry.cls)
