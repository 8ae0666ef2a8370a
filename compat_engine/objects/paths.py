"""The paths that Flax gives to state."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from compat_engine.adapters import flax as flax_adapter
from compat_engine.objects import kinds
from compat_engine.objects.layout import Entry, Layout, Slot

Path = tuple[Any, ...]
Visit = TypeVar("Visit")


def traverse(
    start: Visit,
    enter: Callable[[Visit], Sequence[Visit]],
    entry_of: Callable[[Visit], Entry | None],
) -> None:
    """Call `enter` in the order of Flax's paths. It returns the children that are to be entered.

    What lies behind a method, a partial or a plain dataclass comes last. Flax does not look there,
    so a Variable that it can reach in another way must get that path.
    """
    stack, postponed = [start], deque[Visit]()
    while stack or postponed:
        visit = stack.pop() if stack else postponed.popleft()
        if children := enter(visit):
            if (entry := entry_of(visit)) and entry.kind.indirect:
                postponed.extend(children)
            else:
                stack.extend(reversed(children))


def path_keys(entry: Entry) -> list[object]:
    return [flax_adapter.path_key(entry.cls, key) for key in entry.keys]


def path_name(root: str, path: Path) -> str:
    return root + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path)


class _AtPath(NamedTuple):
    entry: int
    path: Path


def state_paths(
    layout: Layout, root: int, containers: bool = False, skip: Callable[[Entry], bool] | None = None
) -> dict[int, Path]:
    """The path of each Variable and array below the root, as in Flax's `State`.

    With `containers`, also of the modules and containers on the way. No path leads through an
    entry for which `skip` holds.
    """
    found: dict[int, Path] = {}

    def enter(visit: _AtPath) -> Sequence[_AtPath]:
        index, path = visit
        if index in found:
            return ()
        found[index] = path
        if (entry := layout.entries[index]).is_state() or (skip and skip(entry)):
            return ()
        pairs = zip(path_keys(entry), entry.slots, strict=True)
        children = [_AtPath(slot, (*path, key)) for key, slot in pairs if slot >= 0]
        # Stored optimizer state has these paths, and `reseed` draws its keys in this order.
        return children[::-1] if entry.kind.indirect else children

    if root >= 0:
        traverse(_AtPath(root, ()), enter, lambda visit: layout.entries[visit.entry])
    return {i: path for i, path in found.items() if containers or layout.entries[i].is_state()}


def hidden_variables(layout: Layout, roots: Sequence[Slot]) -> dict[int, int]:
    """Those that a module holds only through an indirect entry, each with that entry."""
    entries = layout.entries
    if not any(entry.kind.indirect for entry in entries):
        return {}
    stack, screens = [(root, False) for root in roots], []
    seen: set[int] = set()
    while stack:
        index, in_module = stack.pop()
        if index < 0 or index in seen:
            continue
        seen.add(index)
        if in_module and entries[index].kind.indirect:
            screens.append(index)
        else:
            in_module |= entries[index].kind.is_node
            stack += [(slot, in_module) for slot in entries[index].slots]
    return {
        index: screen
        for screen in screens
        for index in layout.below(screen)
        if index not in seen and entries[index].kind in kinds.VARIABLES
    }
