"""Plans that serve any function, since such as `grad(f)` are mostly made anew for each call."""

from collections.abc import Iterator, Sequence
from typing import Any

from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import Context, Flat, Layout
from compat_engine.objects.walk import walk
from compat_engine.plan.picking import picker
from compat_engine.plan.planner import Planner
from compat_engine.plan.recent import Recent, held_by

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


class SharedPlan:
    """For objects whose walk would give this very layout: an equal static object does not do."""

    def __init__(self, roots: Sequence[object], flat: Flat, contexts: Sequence[Context]) -> None:
        self.layout = layout = flat.layout
        held_by(layout)
        self.planner = Planner(tuple(layout.names), tuple(contexts))
        self.planner.learn(roots, flat)
        self.copies = Planner(layout.names, contexts)
        """For the objects that are rebuilt from the layout, whose leaves may be of any type."""
        values = enumerate(layout.statics)
        self._pick_statics = picker([at for at, value in values if not statics.is_value(value)])
        entries = enumerate(zip(layout.entries, flat.objects, strict=True))
        self._described = [(i, e.kind) for i, (e, obj) in entries if _described_by(e.kind, obj)]
        self._static_objects = self._static_objects_of(flat)

    def _static_objects_of(self, flat: Flat) -> list[object]:
        found = list(self._pick_statics(flat.statics))
        for index, kind in self._described:
            found += _described_by(kind, flat.objects[index])
        return found

    def recognise(self, roots: Sequence[object]) -> Flat | None:
        try:
            flat = self.planner.recognise(roots)
        except Exception:  # the user's `==`, which a walk does not call, may raise anything
            return None
        is_own = flat and kinds.identical(self._static_objects_of(flat), self._static_objects)
        return flat if is_own else None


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


def planner_for_copies(layout: Layout) -> Planner | None:
    return next((plan.copies for plan in _recent.plans if plan.layout is layout), None)
