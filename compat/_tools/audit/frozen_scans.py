"""What a `scan` captures. Flax's keeps its first trace, and ours traces at each call."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from compat._core.callee import Cache
from compat._tools.audit.journal import Observation
from compat._tools.codes import Code
from compat_engine.adapters import jax_adapter
from compat_engine.objects.layout import Layout

_core: Any = jax.extend.core
_CHANGED = Observation(
    Code.FROZEN_MODULE,
    "tree",
    fix="if the program relies on the first values, let the function capture a copy of them",
    message="Flax's scan keeps the first values of what its function captures, "
    "and compat follows their changes",
)


class ScanTraces:
    """Compares each trace of one `scan(f)` with the first for such arguments."""

    def __init__(self) -> None:
        self._first: Cache | None = Cache()

    def see(self, layout: Layout, closed: Any) -> Iterator[Observation]:
        if self._first is None:
            return
        key = layout, tuple(closed.in_avals)
        now = [None if isinstance(v, jax_adapter.Tracer) else v for v in _contents(closed)]
        first = self._first.get(key) or self._first.put(key, now)
        if len(first) != len(now) or not all(map(_is_same, first, now)):
            self._first = None  # frees the old arrays
            yield _CHANGED


def _contents(jaxpr: Any) -> Iterator[object]:
    """Its operations and constants, at every depth."""
    yield from getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    atoms = list(jaxpr.outvars)
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        atoms += equation.invars
        for value in equation.params.values():
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, (_core.Jaxpr, _core.ClosedJaxpr)):
                    yield from _contents(item)
    yield from (atom.val for atom in atoms if isinstance(atom, _core.Literal))


def _is_same(old: object, new: object) -> bool:
    return old is new or _bytes(old) == _bytes(new)


def _bytes(value: Any) -> object:
    """Or its `id`, if they cannot be read."""
    if value is None or jax_adapter.is_ref(value):
        return id(value)
    if isinstance(value, jax.Array):
        if value.is_deleted() or not value.is_fully_addressable:
            return id(value)
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
    return np.asarray(value).tobytes()
