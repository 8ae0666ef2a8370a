"""The fast path: check that objects still have a known layout, without walking them.

A plan is a `Shape` with `Settings`. It holds classes and static values only. Where the C
extension is in use, their twins in `native_plan.py` take their place.
"""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from compat_engine.adapters import access
from compat_engine.objects import walk
from compat_engine.objects.layout import Context, Flat, Layout
from compat_engine.plan import native, native_plan
from compat_engine.plan.settings import Settings
from compat_engine.plan.shape import Shape


class Planner:
    """Takes apart the arguments of one function, called in one way. Safe to share by threads."""

    SHAPES, SETTINGS = 8, 64
    IN_PYTHON, IN_C = (Shape, Settings), (native_plan.NativeShape, native_plan.NativeSettings)
    halves: tuple[Any, Any] = IN_C if native.IS_IN_USE else IN_PYTHON

    def __init__(
        self, names: Sequence[str], contexts: Sequence[Context], walks_first: int = 0
    ) -> None:
        """`walks_first` calls go unplanned, for functions that are mostly called only once."""
        self.names, self.contexts, self._walks_first = names, contexts, walks_first
        self._plans: list[tuple[Any, list[Any]]] = []
        self._unplanned: deque[Layout] = deque(maxlen=self.SHAPES)
        self._lock = threading.Lock()

    def recognise(self, roots: Sequence[object], is_read: bool = True) -> Flat | None:
        """None unless there is a plan for these objects."""
        for shape, all_settings in self._plans:
            if view := shape.gather(roots):
                for settings in all_settings:
                    if settings.matches(view):
                        objects, leaves, values = shape.parts(view)
                        if (listener := access.thread.listener) and is_read:
                            listener.reading(objects)
                        return tuple.__new__(Flat, (settings.layout, objects, leaves, values))
        return None

    def flatten(self, roots: Sequence[object]) -> Flat:
        flat = self.recognise(roots)
        return flat or self.learn(roots, walk.walk(roots, self.names, self.contexts))

    def learn(self, roots: Sequence[object], flat: Flat, is_run: bool = True) -> Flat:
        """Gives equal layouts as one object. A call that only traces is not worth a plan."""
        with self._lock:
            layout = self._known(flat.layout)
            if is_run and self._walks_first <= 0:
                self._learn(roots, flat, layout)
            else:
                self._walks_first -= is_run
                self._unplanned.appendleft(layout)
            return flat._replace(layout=layout)

    def _known(self, layout: Layout) -> Layout:
        planned = (each.layout for _, all_settings in self._plans for each in all_settings)
        for old in (*planned, *self._unplanned):
            if old == layout:
                return old
        return layout

    def _learn(self, roots: Sequence[object], flat: Flat, layout: Layout) -> None:
        new_shape, new_settings = self.halves
        shape, all_settings, others = new_shape(flat), list[Any](), []
        for old, old_settings in self._plans:
            if old.signature == shape.signature:
                all_settings = old_settings
                for context, allowed in shape.leaf_types.items():
                    allowed |= old.leaf_types[context]
            else:
                others.append((old, old_settings))
        if view := shape.gather(roots):  # not so for a pytree whose flatten is erratic
            if not any(settings.matches(view) for settings in all_settings):
                all_settings = [new_settings(view, layout), *all_settings][: self.SETTINGS]
            self._plans = [(shape, all_settings), *others][: self.SHAPES]
