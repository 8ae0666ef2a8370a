"""The paths that Flax gives to state."""

from collections import deque
from typing import Any

from tree_mode import flax_adapter, kinds
from tree_mode.layout import Layout, Slot

Path = tuple[Any, ...]


def state_paths(layout: Layout, root: Slot, containers: bool = False) -> dict[int, Path]:
    """The path of each Variable and array below the root, as in Flax's `State`.

    With `containers`, also of the modules and containers on the way.
    """
    found, seen = {}, set()
    stack, postponed = list[tuple[Slot, Path]]([(root, ())]), deque[tuple[Slot, Path]]()
    while stack or postponed:
        index, path = stack.pop() if stack else postponed.popleft()
        if index < 0 or index in seen:
            continue
        seen.add(index)
        entry = layout.entries[index]
        if entry.kind is kinds.LEAF or entry.kind in kinds.VARIABLES:
            found[index] = path
            continue
        if containers:
            found[index] = path
        children = [
            (slot, (*path, flax_adapter.path_key(entry.cls, key)))
            for key, slot in zip(entry.keys, entry.slots, strict=True)
            if slot >= 0
        ]
        (postponed if entry.kind.indirect else stack).extend(reversed(children))
    return found
