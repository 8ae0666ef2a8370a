"""Read the arrays of a call or of a module. What does not change from call to call is kept."""

import functools
import numbers
import re
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compat._tools.verify.recording import paths
from compat._tools.verify.recording.events import Leaf, Reading, Role
from compat._tools.verify.recording.reduction import fingerprints
from compat_engine.adapters import jax_adapter, jax_programs
from compat_engine.objects.layout import Layout
from compat_engine.objects.walk import walk
from compat_engine.plan.planner import Planner

RESULT = "result"
_IN_RESULT = re.compile(rf"{RESULT}\b")
_dtype_name = functools.cache(str)

_Selection = Callable[[Leaf], bool]


class _Table:
    """The leaves that are wanted of one layout."""

    def __init__(self, named: list[paths.Named], is_wanted: _Selection) -> None:
        self._named, self._is_wanted = named, is_wanted
        self._known: tuple[list[object], tuple[Leaf, ...], list[int]] = [], (), []

    def read(self, objects: Sequence[object]) -> Reading:
        concrete = jax_programs.ConcreteArray
        values: list[Any] = [
            named.constant if named.index is None else objects[named.index] for named in self._named
        ]
        types: list[object] = [v.aval if type(v) is concrete else None for v in values]
        for at in [at for at, aval in enumerate(types) if aval is None]:
            values[at] = array = as_array(values[at], self._named[at].has_numbers)
            types[at] = array is not None and (array.dtype, array.shape)
        known, leaves, wanted = self._known
        if types != known:
            found = {
                at: _leaf(named, array)
                for at, (named, array) in enumerate(zip(self._named, values, strict=True))
                if array is not None
            }
            wanted = [at for at, leaf in found.items() if self._is_wanted(leaf)]
            leaves = tuple(found[at] for at in wanted)
        self._known = types, leaves, wanted
        arrays = [values[at] for at in wanted]
        return Reading(leaves, fingerprints(arrays), arrays)


def as_array(value: Any, has_numbers: bool) -> Any:
    """None for what is no leaf after all."""
    if isinstance(value, numbers.Number | np.bool_):
        value = np.asarray(value) if has_numbers else None
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, jax_adapter.ARRAY_CLASSES) else None
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        return None
    # As JAX would take it: only some transforms hand an unchanged value back converted.
    return np.asarray(value).astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)


def _leaf(named: paths.Named, array: Any) -> Leaf:
    role = Role.RANDOM if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else named.role
    return Leaf(tuple(named.names), _dtype_name(array.dtype), tuple(array.shape), role)


class _Side:
    def __init__(self, names: tuple[str, ...], is_wanted: _Selection) -> None:
        self._planner, self._is_wanted = Planner(names, [paths.CONTEXT] * len(names)), is_wanted
        self._tables = weakref.WeakKeyDictionary[Layout, _Table]()

    def read(self, values: Sequence[object]) -> Reading:
        # A plan would keep a function alive, and the modules that it has captured.
        roots = [None if callable(v) and paths.holds_no_numbers(v) else v for v in values]
        flat = self._planner.flatten(roots)
        if (table := self._tables.get(flat.layout)) is None:
            table = _Table(paths.name_leaves(flat.with_own_configs()), self._is_wanted)
            self._tables[flat.layout] = table
        return table.read(flat.objects)


class CallReader:
    """For the calls of one function that have the same names for their arguments."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._before = _Side(names, lambda leaf: True)
        self._after = _Side((*names, RESULT), _is_output)

    def inputs(self, arguments: Sequence[object]) -> Reading:
        return self._before.read(arguments)

    def outputs(self, arguments: Sequence[object], result: object) -> Reading:
        return self._after.read([*arguments, result])


def _is_output(leaf: Leaf) -> bool:
    """Whether a write to a plain container reaches the caller shows in the next call."""
    return leaf.role is not Role.DATA or any(map(_IN_RESULT.match, leaf.names))


def read_attributes(name: str, attributes: dict[str, object], opaque: Container[int]) -> Reading:
    """Without random streams. `opaque` has the identities of modules that are not to be entered."""
    flat = walk([attributes], [name], [paths.CONTEXT])
    named = paths.name_leaves(flat, Role.STATE, opaque)
    return _Table(named, lambda leaf: leaf.role is not Role.RANDOM).read(flat.objects)
