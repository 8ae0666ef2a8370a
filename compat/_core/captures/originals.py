"""Undoing what the function wrote to outside modules, and nothing that another thread wrote."""

import sys
import threading
import traceback

from compat._core.captures.origins import is_users_code
from compat._core.captures.reach import Reach
from compat_engine.changes.snapshot import forget_cached, holds_tracer
from compat_engine.objects import kinds, statics

_THREAD_STARTS = frozenset({"start", "submit", "apply_async", "map_async"})


class Originals:
    def __init__(self) -> None:
        self._saved: dict[int, tuple[object, kinds.Kind, kinds.Parts]] = {}
        self._written: set[int] = set()
        self._had_company: bool | None = None

    def save(self, obj: object) -> None:
        if id(obj) not in self._saved and (kind := kinds.kind_of(obj)) and kind.mutable:
            if kind.is_node and self._had_company is None:
                self._had_company = _has_company()
            self._saved[id(obj)] = obj, kind, kind.split(obj)

    def expect_write(self, obj: object) -> None:
        """This thread is about to write to it. Only then is a Variable's value saved."""
        self.save(obj)
        self._written.add(id(obj))

    def restore(self, reach: Reach) -> list[object]:
        """Returns the objects that this thread had changed."""
        changed = [saved for saved in self._saved.values() if _has_changed(*saved)]
        if not changed:
            return []
        starts_threads = not _THREAD_STARTS.isdisjoint(reach.names.attributes)
        is_alone = not (self._had_company or starts_threads or _has_company())
        restored = []
        for obj, kind, parts in changed:
            is_state = kind.is_node or id(obj) in reach.within_nodes
            # `append` and `del` call no Python code, so among threads they cannot be told apart.
            # Such a write stays, as in eager Python.
            is_ours = is_alone or id(obj) in self._written or _gained_tracer(obj, kind, parts)
            if is_state and is_ours:
                kind.fill(obj, *parts)
                restored.append(obj)
        return restored


def _has_company() -> bool:
    """Whether another thread is in the user's code."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    frames = (frame for top in stacks.values() for frame, _ in traceback.walk_stack(top))
    return any(is_users_code(frame.f_globals) for frame in frames)


def _gained_tracer(obj: object, kind: kinds.Kind, old: kinds.Parts) -> bool:
    (*_, old_values), (*_, values) = old, kind.split(obj)
    before = set(map(id, old_values))
    return holds_tracer([value for value in values if id(value) not in before])


def _has_changed(obj: object, kind: kinds.Kind, old: kinds.Parts) -> bool:
    old_aux, old_keys, old_values = old
    if kind.dotted:
        forget_cached(obj, old_keys)
    aux, keys, values = kind.split(obj)
    if keys != old_keys or not kinds.identical(values, old_values):
        return True
    return kind is not kinds.MODULE and not statics.same(aux, old_aux)
