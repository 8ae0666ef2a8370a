"""The modules that Flax freezes, because a transform reaches them other than as arguments."""

import contextlib
import operator
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from compat._core.call.lifting import Bound, Lifted, lift
from compat._tools.api_names import WRAPPING_TRANSFORMS
from compat._tools.audit.journal import Calls, Observation
from compat._tools.findings.codes import STORED_TRANSFORM, STORED_TRANSFORM_FIX, Code
from compat_engine.adapters import jax_adapter
from compat_engine.errors import CompatError
from compat_engine.objects.layout import Flat
from compat_engine.objects.walk import walk

_STORED = Observation(Code.FROZEN_MODULE, "tree", (), STORED_TRANSFORM_FIX, STORED_TRANSFORM)
_KEEP_TRACES = ("jit", "jit_partial", "pmap", "remat", "scan")
"""Flax's other transforms run the function at each call."""


def of_change(transform: str, path: str) -> Iterator[Observation]:
    """A module that is no argument has changed between two calls."""
    if transform in _KEEP_TRACES:
        message = (
            f"Flax's {transform} keeps the first values of a module that is no argument, "
            "and compat follows its changes"
        )
        yield Observation(Code.FROZEN_MODULE, "tree", (path,), message=message)


class BoundModules:
    """What one `jit(model)` or `jit(model.method)` was given at its first call."""

    def __init__(self, transform: str, lifted: Lifted) -> None:
        self._transform, self._count, self._keywords = transform, len(lifted.args), {*lifted.kwargs}
        self._first: Flat | None = None
        self._has_changed = False

    def see(self, flat: Flat) -> Iterator[Observation]:
        if self._has_changed:
            return
        layout = flat.layout
        bound = [
            layout.value(slot, flat.objects)
            for at, (name, slot) in enumerate(zip(layout.names, layout.roots, strict=True))
            if at < self._count or name in self._keywords
        ]
        names = [type(value).__name__ for value in bound]
        now = walk(bound, names)
        if any(isinstance(leaf, jax_adapter.Tracer) for leaf in now.leaves):
            return
        first = self._first = self._first or now
        if first.layout != now.layout or any(map(operator.is_not, first.leaves, now.leaves)):
            self._has_changed, self._first = True, None  # frees the old arrays
            yield from of_change(self._transform, ", ".join(names))


def watch_bound(transform: str, function: Any) -> BoundModules | None:
    """None if the function brings no module along, or Flax would not freeze it."""
    if transform not in WRAPPING_TRANSFORMS or transform not in _KEEP_TRACES:
        return None
    lifted = lift(function)
    return BoundModules(transform, lifted) if lifted.args or lifted.kwargs else None


class StoredTransforms:
    """Finds `remat(layer)` inside a module, and tells the site that made it."""

    def __init__(self) -> None:
        self._sites: weakref.WeakKeyDictionary[Any, Calls] = weakref.WeakKeyDictionary()

    def built(self, cls: type, node: Any, caller: FrameType) -> None:
        """Look at each new module too, since it may never be passed to anything."""
        if self._sites:
            with contextlib.suppress(CompatError):
                self.see(walk([node], [cls.__name__]))

    def made(self, transform: str, result: object, calls: Calls) -> None:
        if transform in WRAPPING_TRANSFORMS and isinstance(result, Bound):
            self._sites[result.func] = calls

    def see(self, flat: Flat) -> None:
        layout = flat.layout
        for index, stored in enumerate(flat.objects) if self._sites else ():
            if not isinstance(stored, Bound) or stored.func not in self._sites:
                continue
            if any(layout.entries[at].kind.is_node for at in layout.ancestors(index)):
                self._sites.pop(stored.func).observe(
                    [_STORED._replace(paths=(layout.name(index),))]
                )
