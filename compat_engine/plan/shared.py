"""Plans that serve any function, since a wrapper such as `grad(f)` is mostly made for one call."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Context, Flat, Layout
from compat_engine.objects.walk import classify, leaves_by_class, walk
from compat_engine.plan.picking import picker
from compat_engine.plan.planner import Planner
from compat_engine.plan.recent import Recent, held_by, require

_COPIED = (tuple, list, set, frozenset, dict)
"""A layout has its own copy of these in metadata."""


def _objects_in(value: Any, containers: tuple[type, ...]) -> Iterator[object]:
    if type(value) in containers:
        for item in value.items() if type(value) is dict else value:
            yield from _objects_in(item, containers)
    elif not statics.is_value(value):
        yield value


def _described_by(kind: kinds.Kind, obj: object) -> list[object]:
    """The objects among its keys and auxiliary data."""
    if kind is kinds.LEAF or kind is kinds.MODULE:
        return []
    if kind is kinds.PYTREE:
        return list(_objects_in(kind.peek(obj)[0], (tuple,)))
    return list(_objects_in(kind.split(obj)[:2], _COPIED))


def _statics_in_context(layout: Layout, contexts: Sequence[Context]) -> list[tuple[Any, Context]]:
    """Each static object once. It is static for what it holds, as a partial with no module is."""
    objects = {~at: x for at, x in enumerate(layout.statics) if not statics.is_value(x)}
    places = list(zip(layout.roots, contexts, strict=True))
    for entry in layout.entries:
        if not objects.keys().isdisjoint(entry.slots):
            places += zip(entry.slots, entry.child_contexts(), strict=True)
    found = [(objects[slot], context) for slot, context in places if slot in objects]
    return list({(id(obj), context): (obj, context) for obj, context in found}.values())


class LenientPlanner(Planner):
    """A plan runs code of the user's that a walk does not, such as `==`. An error is a miss."""

    def recognise(self, roots: Sequence[object], is_read: bool = True) -> Flat | None:
        try:
            return super().recognise(roots, is_read)
        except Exception:
            return None

    def try_to_learn(self, roots: Sequence[object], flat: Flat) -> bool:
        with contextlib.suppress(Exception):
            self.learn(roots, flat)
            return True
        return False


class SharedPlan:
    """For objects whose walk would give this very layout: an equal static object does not do."""

    def __init__(self, roots: Sequence[object], flat: Flat, contexts: Sequence[Context]) -> None:
        self.layout = layout = flat.layout
        held_by(layout)
        self.planner = LenientPlanner(tuple(layout.names), tuple(contexts))
        require(self.planner.try_to_learn(roots, flat))
        self.copies = LenientPlanner(layout.names, contexts)
        """For the objects that are rebuilt from the layout, whose leaves may be of any type."""
        values = enumerate(layout.statics)
        self._pick_statics = picker([at for at, value in values if not statics.is_value(value)])
        entries = enumerate(zip(layout.entries, flat.objects, strict=True))
        self._described = [(i, e.kind) for i, (e, obj) in entries if _described_by(e.kind, obj)]
        self._static_objects = self._static_objects_of(flat)
        self._statics_in_context = _statics_in_context(layout, contexts)

    def _static_objects_of(self, flat: Flat) -> list[object]:
        found = list(self._pick_statics(flat.statics))
        for index, kind in self._described:
            found += _described_by(kind, flat.objects[index])
        return found

    def _ends_where_a_walk_would(self, flat: Flat) -> bool:
        """A plan knows a leaf by its class, but a walk looks into some, such as a dataclass."""
        if doubtful := set(map(type, flat.leaves)) - leaves_by_class():
            for index, leaf in zip(self.layout.leaves, flat.leaves, strict=True):
                context = self.layout.entries[index].context
                if type(leaf) in doubtful and classify(leaf, context) is not kinds.LEAF:
                    return False
        return not any(itertools.starmap(classify, self._statics_in_context))

    def recognise(self, roots: Sequence[object]) -> Flat | None:
        flat = self.planner.recognise(roots)
        if flat and kinds.identical(self._static_objects_of(flat), self._static_objects):
            return flat if self._ends_where_a_walk_would(flat) else None
        return None


_recent = Recent[SharedPlan]()


def flatten(roots: Sequence[object], names: Sequence[str], contexts: Sequence[Context]) -> Flat:
    """What `walk` gives."""
    names, contexts = tuple(names), tuple(contexts)
    for plan in _recent.plans:
        is_for_these = plan.planner.names == names and plan.planner.contexts == contexts
        if is_for_these and (flat := plan.recognise(roots)):
            _recent.served(plan)
            return flat
    walked = walk(roots, names, contexts)
    likeness = names, len(walked.objects)
    _recent.missed(likeness, lambda: SharedPlan(roots, walked, contexts))
    return walked


def planner_for_copies(layout: Layout) -> LenientPlanner | None:
    return next((plan.copies for plan in _recent.plans if plan.layout is layout), None)
