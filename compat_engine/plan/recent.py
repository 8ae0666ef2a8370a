"""What is remembered of the structures that come again and again."""

import contextlib
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from compat_engine.adapters import jax_adapter
from compat_engine.errors import AliasError, UnsupportedError
from compat_engine.objects import statics
from compat_engine.plan.contents import referents

Plan = TypeVar("Plan")

_MOST_OBJECTS, _MOST_BYTES = 2_000_000, 1 << 20


class UnplannableError(Exception):
    """These objects have to be taken apart at each call."""


_FROM_ODD_OBJECTS = AliasError, UnsupportedError, RecursionError, ReferenceError
"""From a list that holds itself, a custom graph node, a very deep value, and a dead weak proxy."""


def require(condition: object) -> None:
    if not condition:
        raise UnplannableError


def held_by(*roots: object) -> set[int]:
    """The ids of all that these keep alive. No plan may hold a model or much data."""
    found = {id(root): root for root in roots}
    pending, size = list(roots), 0
    while pending:
        obj: Any = pending.pop()
        cls = type(obj)  # `isinstance` would run the code of a proxy
        require(not (statics.is_node(obj) or issubclass(cls, jax_adapter.Tracer)))
        require(len(found) < _MOST_OBJECTS)
        if issubclass(cls, (jax.Array, np.ndarray)):
            require((size := size + obj.size * obj.dtype.itemsize) <= _MOST_BYTES)
            continue
        if cls is types.FunctionType:  # its globals live on anyway
            parts = [obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        else:
            parts = [] if issubclass(cls, (type, types.ModuleType)) else referents([obj])
        for part in parts:
            if type(part) not in statics.BARREN and id(part) not in found:
                found[id(part)] = part
                pending.append(part)
    return set(found)


class _Shelf(Generic[Plan]):
    """A cycle, which the garbage collector frees like any other."""

    def __init__(self) -> None:
        self.plans: tuple[Plan, ...] = ()
        self._itself = self


class Recent(Generic[Plan]):
    """The plans that were used last. Threads may at worst lose a plan, which is made again.

    They are held weakly, so that no static value outlives a full garbage collection on their
    account. A spare shelf ages meanwhile, or the next minor collection would take the plans.
    """

    PLANS, COUNTS, CALLS_TO_PAY = 16, 4096, 4

    def __init__(self) -> None:
        self._spare = _Shelf[Plan]()
        self._shelf: Callable[[], _Shelf[Plan] | None] = lambda: None
        self._misses = Counter[Hashable]()
        self._unpaid: dict[int, tuple[Hashable, int]] = {}
        """For a new plan, by id, the likeness that it was made for and the calls it has served."""

    @property
    def plans(self) -> tuple[Plan, ...]:
        return shelf.plans if (shelf := self._shelf()) else ()

    def use(self, plan: Plan) -> None:
        if not (shelf := self._shelf()):
            shelf, self._spare = self._spare, _Shelf[Plan]()
            self._shelf = weakref.ref(shelf)
        if shelf.plans[:1] != (plan,):
            others = (other for other in shelf.plans if other is not plan)
            shelf.plans = (plan, *others)[: self.PLANS]

    def served(self, plan: Plan) -> None:
        """Once a plan has paid for itself, the next structure of its kind need not wait longer."""
        self.use(plan)
        if unpaid := self._unpaid.pop(id(plan), None):
            likeness, calls = unpaid
            if calls + 1 < self.CALLS_TO_PAY:
                self._unpaid[id(plan)] = likeness, calls + 1
            else:
                self._misses.pop(likeness, None)

    def missed(self, likeness: Hashable, make_plan: Callable[[], Plan]) -> None:
        """Planning costs several calls, so it is tried at the 2nd, 4th, 8th... miss of a kind."""
        if len(self._misses) > self.COUNTS:
            self._misses.clear()
            self._unpaid.clear()
        self._misses[likeness] = count = self._misses[likeness] + 1
        if count > 1 and count & (count - 1) == 0:
            with contextlib.suppress(UnplannableError, *_FROM_ODD_OBJECTS):
                self.use(plan := make_plan())
                self._unpaid[id(plan)] = likeness, 0
