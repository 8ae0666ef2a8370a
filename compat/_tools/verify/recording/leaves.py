"""Name the arrays in some objects, by paths that are the same on every Flax and in every mode."""

import functools
import numbers
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compat._tools.verify.recording.events import Leaf, Reading, Role
from compat._tools.verify.recording.reduction import fingerprints
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds, statics

nnx = flax_adapter.nnx
_ROLES = ((nnx.RngState, Role.RANDOM), (nnx.Param, Role.WEIGHT))
_dtype_name = functools.cache(str)


class _Visit(NamedTuple):
    value: Any
    name: str
    role: Role
    has_numbers: bool
    """Whether Python numbers count. In a module they are settings, which differ by release."""
    above: tuple[int, ...] = ()
    """The plain containers on the way from the last module, against cycles."""


class Leaves:
    def __init__(self, opaque: Container[int] = ()) -> None:
        """`opaque` has the identities of modules that are not to be entered."""
        self._opaque = opaque
        self._found: dict[object, tuple[list[str], Role, Any]] = {}
        self._owners: list[object] = []

    def add(self, name: str, value: object, *, is_module: bool = False) -> "Leaves":
        """With `is_module`, the value is a dict of a module's attributes."""
        roots = deque([_Visit(value, name, Role.STATE if is_module else Role.DATA, not is_module)])
        optimizers = set()
        while roots:
            pending, seen = [roots.popleft()], set()
            while pending:
                visit = pending.pop()
                if statics.is_node(visit.value):
                    if id(visit.value) in seen or id(visit.value) in self._opaque:
                        continue
                    seen.add(id(visit.value))
                    self._owners.append(visit.value)  # so that its identity stays its own
                children = list(self._enter(visit))
                # Only an old optimizer holds its model, which must have its other path first.
                if isinstance(visit.value, nnx.Optimizer):
                    held = f"{visit.name}.model"
                    if id(visit.value) not in optimizers:
                        optimizers.add(id(visit.value))
                        roots += (child for child in children if child.name == held)
                    children = [child for child in children if child.name != held]
                pending += reversed(children)
        return self

    def _enter(self, visit: _Visit) -> Iterable[_Visit]:
        value, name, role, has_numbers, above = visit
        if type(value) in statics.TEXT_LIKE or id(value) in above:
            return ()
        if flax_adapter.is_state_leaf(value):
            cls = type(value) if isinstance(value, flax_adapter.Variable) else value.type
            role = next((role for base, role in _ROLES if issubclass(cls, base)), Role.STATE)
            held = flax_adapter.leaf_value(value)
            if self._add_array(id(value), _Visit(held, name, role, True)):
                self._owners.append(value)
                return ()
            return [_Visit(held, name, role, True)]
        if self._add_array(name, visit) or not (kind := _kind(value)):
            return ()
        if kind is kinds.MODULE:
            role, has_numbers, above = Role.STATE, False, ()
        else:
            has_numbers &= kind is not kinds.RECORD and not isinstance(value, nnx.State)
            above = (*above, id(value))
        _, keys, children = kind.split(value)
        pairs = sorted(zip(map(_step, keys), children, strict=True), key=_natural)
        return [_Visit(child, name + step, role, has_numbers, above) for step, child in pairs]

    def _add_array(self, key: object, visit: _Visit) -> bool:
        value = visit.value
        if isinstance(value, numbers.Number | np.bool_):
            if not visit.has_numbers:
                return True
            value = np.asarray(value)
        if not isinstance(value, jax_adapter.ARRAY_CLASSES):
            return False
        if isinstance(value, np.ndarray):
            if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
                return True
            # As JAX would take it: only some transforms hand an unchanged value back converted.
            value = np.asarray(value).astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
        role = Role.RANDOM if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else visit.role
        self._found.setdefault(key, ([], role, value))[0].append(visit.name)
        return True

    def without(self, role: Role) -> "Leaves":
        self._found = {key: found for key, found in self._found.items() if found[1] is not role}
        return self

    def read(self) -> Reading:
        found = self._found.values()
        leaves = (
            Leaf(tuple(names), _dtype_name(array.dtype), tuple(array.shape), role)
            for names, role, array in found
        )
        return dict(zip(leaves, fingerprints([array for _, _, array in found]), strict=True))


def _kind(value: object) -> kinds.Kind | None:
    """None for what holds no numbers of the program's, such as the residuals in a pullback."""
    if isinstance(value, flax_adapter.GRAPH_DEFS):
        return None
    kind = kinds.kind_of(value)
    is_function = isinstance(value, jax.tree_util.Partial) or (
        callable(value) and type(value).__module__.startswith(("jax", "compat"))
    )
    if kind is not kinds.MODULE and (is_function or kind in (kinds.METHOD, kinds.PARTIAL)):
        return None
    return kind


def _step(key: object) -> str:
    """Whether 0 is an int or a string depends on the container, and so on the release."""
    text = str(key)
    return f".{text}" if text.isidentifier() else f"[{text}]"


def _natural(pair: tuple[str, object]) -> tuple[int, str]:
    step = pair[0]
    return len(step) if step[1:-1].isdecimal() else 0, step
