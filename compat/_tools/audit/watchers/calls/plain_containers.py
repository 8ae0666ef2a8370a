"""Containers of state, which Flax passes as copies with sorted keys, and `compat` as they are."""

import operator
from collections import OrderedDict
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import jax

from compat._core.function import Function
from compat._tools.audit.journal import Observation
from compat._tools.findings.codes import Code
from compat._tools.flax_options import PLAIN_CONTAINER
from compat_engine.changes.changes import Changes
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import ARGUMENT, Flat, Layout
from compat_engine.objects.walk import walk

FIX = "wrap the function in compat.with_jax_containers, as migrate does"


class Copying(NamedTuple):
    """One call by value, when it is over."""

    originals: list[Any]
    """Each container and leaf of the arguments."""
    copies: list[Any]
    """What the function got in their place."""
    result: Any
    """As the function gave it."""


def _parts(tree: Any) -> list[Any]:
    """Each container and leaf, down to the modules and Variables."""
    found = []

    def is_node(part: object) -> bool:
        found.append(part)
        return statics.is_node(part)

    jax.tree.leaves(tree, is_node)
    return found


def logged(function: Function, arguments: object, log: list[Copying]) -> Function:
    """A wrapper for the function, which is called with copies of these `(args, kwargs)`."""

    def run(*args: object, **kwargs: object) -> object:
        copies = _parts((args, kwargs))
        result = function(*args, **kwargs)
        log.append(Copying(_parts(arguments), copies, result))
        return result

    return run


def copies_by_id(copying: Copying) -> dict[int, Any]:
    return dict(zip(map(id, copying.originals), copying.copies, strict=False))


def written(changes: Changes, after: Flat, copying: Copying) -> Iterator[int]:
    """The containers of state among the arguments, if the function wrote to their copies."""
    layout, copies = changes.before, copies_by_id(copying)
    known = copies.keys() | map(id, copying.copies)
    for index in layout.plain_containers(*layout.roots):
        original = after.objects[index]
        if layout.entries[index].is_copy or id(original) not in copies:
            continue
        old, was = _children(original, known)
        new, now = _children(copies[id(original)], known)
        expected = (copies.get(id(child)) for child in old)
        if was != now or any(map(operator.is_not, expected, new)):
            yield index


def _children(container: object, known: Set[int]) -> tuple[list[Any], object]:
    """This looks through the containers that a pytree makes only in order to be flattened."""
    return jax.tree.flatten(container, lambda part: part is not container and id(part) in known)


def of_order(changes: Changes, copying: Copying) -> Iterator[Observation]:
    result = walk([copying.result], ["result"], [ARGUMENT]).layout
    if paths := (*_unsorted(changes.before), *_unsorted(result)):
        message = f"Flax rebuilds {PLAIN_CONTAINER} with sorted keys, and compat keeps the order"
        yield Observation(Code.DICT_ORDER, "tree", paths, FIX, message)


def _unsorted(layout: Layout) -> Iterator[str]:
    for index in layout.plain_containers(*layout.roots):
        entry = layout.entries[index]
        if entry.kind is not kinds.DICT or entry.cls is OrderedDict or entry.is_copy:
            continue
        if entry.order != entry.keys and not layout.is_in_state(index):
            yield layout.name(index)
