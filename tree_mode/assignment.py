"""Spreading prefixes over a layout, so that each Variable and array has one."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from tree_mode import flax_adapter, kinds
from tree_mode.changes import Changes
from tree_mode.errors import AliasError, PrefixError
from tree_mode.layout import PLAIN, Flat, Layout, Slot, listing
from tree_mode.paths import Path
from tree_mode.prefixes import ANY, Branch, Rule, Spec


def _agree(first: Any, second: Any) -> bool:
    return first is second or first is ANY or second is ANY or bool(first == second)


_Task = tuple[Slot, Spec, Path, tuple[int, int]]


class Assignment:
    """The prefix of each entry of a layout. Holds no user objects."""

    def __init__(self, layout: Layout, option: str) -> None:
        self.layout, self.option = layout, option
        self.specs: list[Spec] = [ANY] * len(layout.entries)
        self.stable = True
        self.paths: dict[int, Path] = {}
        """Where a rule or a branch met a container, for what is added to it later."""
        self._places: dict[int, tuple[int, int]] = {}

    @classmethod
    def of(cls, flat: Flat, specs: Sequence[Spec], option: str) -> "Assignment":
        """Spread one spec for each root. A Variable must get the same prefix by every path."""
        self, layout = cls(flat.layout, option), flat.layout
        for root, (slot, spec) in enumerate(zip(layout.roots, specs, strict=True)):
            if layout.repeats or isinstance(spec, (Rule, Branch)):
                self._spread((slot, spec, (), (-1, root)), flat.objects)
            elif slot >= 0:  # a tree is a run of entries
                end = next((s for s in layout.roots[root + 1 :] if s >= 0), len(self.specs))
                self.specs[slot:end] = [spec] * (end - slot)
        return self

    def extend(
        self, changes: Changes, objects: Sequence[Any], spec: Spec, option: str
    ) -> "Assignment":
        """Cover `changes.after` too: the result by `spec`, and additions by where they are."""
        after = Assignment(changes.after, self.option)
        after.specs[: len(self.specs)] = self.specs
        for index, keys in changes.edits.items():
            entry, added = changes.after.entries[index], set(keys)
            for task in after._children(index, self.specs[index], self.paths.get(index, ()), False):
                if entry.keys[task[3][1]] in added:
                    after._spread(task, objects)
        after.option = option
        after._spread((changes.result, spec, (), (-1, len(changes.after.roots) - 1)), objects)
        return after

    def of_leaves(self) -> list[Any]:
        return [self.specs[index] for index in self.layout.leaves]

    def _spread(self, start: _Task, objects: Sequence[Any]) -> None:
        entries, seen = self.layout.entries, set()
        stack, postponed = [start], deque[_Task]()
        while stack or postponed:
            index, spec, path, place = stack.pop() if stack else postponed.popleft()
            if index < 0 or (index, id(spec)) in seen:
                continue
            seen.add((index, id(spec)))
            entry = entries[index]
            is_state = entry.kind is kinds.LEAF or entry.kind in kinds.VARIABLES
            if isinstance(spec, Rule):
                if spec.restarts and entry.kind.is_node and self._is_outermost(place):
                    path = ()
                if is_state:
                    is_plain = entry.kind is kinds.LEAF and entry.context & PLAIN
                    spec = self._choose(spec, bool(is_plain), path, objects[index], place)
            if is_state and isinstance(spec, Branch) and not spec.children.keys() & {"value"}:
                raise self._mismatch(place, spec, "is a single Variable or array")
            if is_state and not _agree(self.specs[index], spec):
                raise self._inconsistent(index, spec, place)
            if self.specs[index] is ANY:
                self.specs[index], self.paths[index], self._places[index] = spec, path, place
            tasks = self._children(index, spec, path, True) if entry.slots else []
            if entry.kind.indirect:  # so that a Variable gets the path that Flax gives it
                postponed.extend(tasks)
            else:
                stack.extend(reversed(tasks))

    def _is_outermost(self, place: tuple[int, int]) -> bool:
        if place[0] < 0:
            return True
        parent = self.layout.entries[place[0]]
        return not parent.kind.is_node and bool(parent.context & PLAIN)

    def _choose(self, rule: Rule, plain: bool, path: Path, obj: Any, place: tuple[int, int]) -> Any:
        self.stable = self.stable and rule.is_stable(path)
        try:
            return rule.choose_plain(path, obj) if plain else rule.choose(path, obj)
        except PrefixError as error:
            name = self.layout.name_at(*place)
            raise PrefixError(f"`{self.option}` has no prefix for `{name}`: {error}") from None

    def _children(self, index: int, spec: Spec, path: Path, strict: bool) -> list[_Task]:
        entry = self.layout.entries[index]
        if not isinstance(spec, (Rule, Branch)):
            return [
                (slot, spec, (), (index, at)) for at, slot in enumerate(entry.slots) if slot >= 0
            ]
        keys = [flax_adapter.path_key(entry.cls, key) for key in entry.keys]
        is_exact = strict and entry.context & PLAIN and not entry.kind.is_node
        if isinstance(spec, Branch) and is_exact and spec.children.keys() != set(keys):
            raise self._mismatch(self.layout.places[index], spec, f"has the keys {keys}")
        tasks: list[_Task] = []
        for at, (key, slot) in enumerate(zip(keys, entry.slots, strict=True)):
            if slot < 0:
                continue
            if isinstance(spec, Rule):
                tasks.append((slot, spec, (*path, key), (index, at)))
            elif key in spec.children:
                tasks.append((slot, spec.children[key], (), (index, at)))
            elif spec.fallback:
                tasks.append((slot, spec.fallback, (key,), (index, at)))
            elif self.layout.leaves_below(slot):
                raise self._mismatch(self.layout.places[index], spec, f"also has {key!r}")
        return tasks

    def _mismatch(self, place: tuple[int, int], spec: Branch, problem: str) -> PrefixError:
        return PrefixError(
            f"`{self.option}` does not fit `{self.layout.name_at(*place)}`, which {problem}, while "
            f"the prefix is a {spec.cls.__name__} with the keys {list(spec.children)}. "
            "Give the prefix the same structure, or one value for all of it."
        )

    def _inconsistent(self, index: int, spec: Spec, place: tuple[int, int]) -> AliasError:
        layout = self.layout
        entry, first = layout.entries[index], self._places.get(index, layout.places[index])
        what = "array" if entry.kind is kinds.LEAF else entry.cls.__name__
        lines = [
            f"{layout.name_at(*at)}: {value}"
            for at, value in ((first, self.specs[index]), (place, spec))
        ]
        return AliasError(
            f"Inconsistent aliasing detected. One {what} is reached by two paths that ask for "
            f"different things:{listing(lines)}Duplicate references must agree in `{self.option}`. "
            "Give both the same prefix, or pass a copy made with `compat.clone`."
        )
