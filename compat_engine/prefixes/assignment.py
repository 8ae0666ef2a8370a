"""Spreading prefixes over a layout, so that each Variable and array has one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from compat_engine.changes.changes import Changes
from compat_engine.errors import PrefixError
from compat_engine.objects import kinds
from compat_engine.objects.layout import PLAIN, Flat, Layout, Place
from compat_engine.objects.paths import Path, path_keys, traverse
from compat_engine.prefixes.specs import ANY, Branch, Rule, Spec


def _agree(first: Spec, second: Spec) -> bool:
    return first is second or first is ANY or second is ANY or bool(first == second)


def _key(spec: Spec) -> Hashable:
    """None for a spec whose outcome cannot be kept."""
    if isinstance(spec, Rule):
        return spec.key
    return repr(spec) if spec is None or type(spec) in (bool, int) else None  # tells 1 from True


def _spreads(layout: Layout) -> dict[Hashable, Any]:
    """What specs have given for this layout, by their keys. `Assignment.of` fills it."""
    return {}


class _Visit(NamedTuple):
    entry: int
    spec: Spec
    path: Path
    place: Place
    parent: "_Visit | None" = None
    """A shared module has one place for each child, however it was reached."""


class Conflict(NamedTuple):
    """A Variable or array that two paths lead to, with different prefixes."""

    option: str
    what: str
    claims: list[str]
    """Each path with its prefix."""


Refuse = Callable[[Conflict], NoReturn]


class Assignment:
    """The prefix of each entry of a layout. Holds no user objects."""

    def __init__(self, layout: Layout, option: str, refuse: Refuse) -> None:
        self.layout, self.option, self._refuse = layout, option, refuse
        self.specs: list[Spec] = [ANY] * len(layout.entries)
        self.stable = True
        """False if a rule may choose otherwise for other objects of this layout."""
        self.paths: dict[int, Path] = {}
        """Where a rule or a branch met a container, for what is added to it later."""
        self._visits: dict[int, _Visit] = {}

    @classmethod
    def of(cls, flat: Flat, specs: Sequence[Spec], option: str, refuse: Refuse) -> "Assignment":
        """Spread one spec for each root."""
        self, layout = cls(flat.layout, option, refuse), flat.layout
        known, keys = layout.derived(_spreads), tuple(map(_key, specs))
        if keys in known:
            self.specs, self.paths, self._visits = known[keys]
            return self
        for root, (slot, spec) in enumerate(zip(layout.roots, specs, strict=True)):
            if layout.repeats or isinstance(spec, (Rule, Branch)):
                self._spread(_Visit(slot, spec, (), Place(-1, root)), flat.objects)
            elif slot >= 0:  # a tree is a run of entries
                end = next((s for s in layout.roots[root + 1 :] if s >= 0), len(self.specs))
                self.specs[slot:end] = [spec] * (end - slot)
        if self._visits and None not in keys:
            known[keys] = self.specs, self.paths, self._visits
        return self

    def extend(
        self, changes: Changes, objects: Sequence[object], spec: Spec, option: str
    ) -> "Assignment":
        """Cover `changes.after` too: the result by `spec`, and additions by where they are."""
        after = Assignment(changes.after, self.option, self._refuse)
        after.specs[: len(self.specs)] = self.specs
        for index, keys in changes.edits.items():
            entry, added = changes.after.entries[index], set(keys)
            path = self.paths.get(index, ())
            for child in after._children(index, self.specs[index], path, None):
                if entry.keys[child.place.position] in added:
                    after._spread(child, objects)
        after.option = option
        last_root = Place(-1, len(changes.after.roots) - 1)
        after._spread(_Visit(changes.result, spec, (), last_root), objects)
        return after

    def of_leaves(self) -> list[Spec]:
        return [self.specs[index] for index in self.layout.leaves]

    def _spread(self, start: _Visit, objects: Sequence[object]) -> None:
        seen: set[tuple[int, int]] = set()

        def enter(visit: _Visit) -> Sequence[_Visit]:
            index, spec, path, place, _ = visit
            if (index, id(spec)) in seen:
                return ()
            seen.add((index, id(spec)))
            entry = self.layout.entries[index]
            is_state = entry.is_state()
            if isinstance(spec, Rule):
                if spec.restarts and entry.kind.is_node and self._is_outermost(place):
                    path = ()
                if is_state:
                    is_plain = entry.kind is kinds.LEAF and entry.context & PLAIN
                    spec = self._choose(spec, bool(is_plain), path, objects[index], place)
            if is_state and isinstance(spec, Branch) and not spec.children.keys() & {"value"}:
                raise self._mismatch(place, spec, "is a single Variable or array")
            if is_state and not _agree(self.specs[index], spec):
                self._refuse(self._conflict(visit, spec))
            if self.specs[index] is ANY:
                self.specs[index], self.paths[index], self._visits[index] = spec, path, visit
            return self._children(index, spec, path, visit) if entry.slots else ()

        if start.entry >= 0:
            traverse(start, enter, lambda visit: self.layout.entries[visit.entry])

    def _is_outermost(self, place: Place) -> bool:
        if place.parent < 0:
            return True
        parent = self.layout.entries[place.parent]
        return not parent.kind.is_node and bool(parent.context & PLAIN)

    def _choose(self, rule: Rule, plain: bool, path: Path, obj: object, place: Place) -> Spec:
        self.stable = self.stable and rule.is_stable(path)
        try:
            return rule.choose_plain(path, obj) if plain else rule.choose(path, obj)
        except PrefixError as error:
            name = self.layout.name_at(*place)
            raise PrefixError(f"`{self.option}` has no prefix for `{name}`: {error}") from None

    def _children(self, index: int, spec: Spec, path: Path, parent: _Visit | None) -> list[_Visit]:
        """There is no `parent` for what a function has added."""
        entry = self.layout.entries[index]
        if not isinstance(spec, (Rule, Branch)):
            return [
                _Visit(slot, spec, (), Place(index, at), parent)
                for at, slot in enumerate(entry.slots)
                if slot >= 0
            ]
        keys = path_keys(entry)
        is_exact = parent and entry.context & PLAIN and not entry.kind.is_node
        if isinstance(spec, Branch) and is_exact and spec.children.keys() != set(keys):
            raise self._mismatch(self.layout.places[index], spec, f"has the keys {keys}")
        visits: list[_Visit] = []
        for at, (key, slot) in enumerate(zip(keys, entry.slots, strict=True)):
            if slot < 0:
                continue
            if isinstance(spec, Rule):
                visits.append(_Visit(slot, spec, (*path, key), Place(index, at), parent))
            elif key in spec.children:
                visits.append(_Visit(slot, spec.children[key], (), Place(index, at), parent))
            elif spec.fallback:
                visits.append(_Visit(slot, spec.fallback, (key,), Place(index, at), parent))
            elif self.layout.leaves_below(slot):
                raise self._mismatch(self.layout.places[index], spec, f"also has {key!r}")
        return visits

    def _mismatch(self, place: Place, spec: Branch, problem: str) -> PrefixError:
        return PrefixError(
            f"`{self.option}` does not fit `{self.layout.name_at(*place)}`, which {problem}, while "
            f"the prefix is a {spec.cls.__name__} with the keys {list(spec.children)}. "
            "Give the prefix the same structure, or one value for all of it."
        )

    def _name(self, visit: _Visit) -> str:
        layout, steps = self.layout, []
        while visit.parent:
            index, position = visit.place
            steps.append(layout.step(index, layout.entries[index].keys[position]))
            visit = visit.parent
        return layout.name_at(*visit.place) + "".join(reversed(steps))

    def _conflict(self, visit: _Visit, spec: Spec) -> Conflict:
        index = visit.entry
        first, what = self._visits.get(index), self.layout.entries[index].noun()
        name = self._name(first) if first else self.layout.name(index)
        claims = [f"{name}: {self.specs[index]}", f"{self._name(visit)}: {spec}"]
        return Conflict(self.option, what, claims)
