"""Name the arrays in some objects, by paths that are the same on every Flax and in every mode."""

import dataclasses
from collections import deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import jax

from compat._tools.verify.recording.events import Role
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects import kinds, statics
from compat_engine.objects.layout import ARRAYS, NUMBERS, Flat, Slot
from compat_engine.objects.walk import walk

nnx = flax_adapter.nnx
CONTEXT = ARRAYS | NUMBERS
_ROLES = ((nnx.RngState, Role.RANDOM), (nnx.Param, Role.WEIGHT))


@dataclasses.dataclass(slots=True)
class Named:
    """An array or a number."""

    names: list[str]
    role: Role
    has_numbers: bool
    """Whether a Python number counts. In a module it is a setting, and those differ by release."""
    index: int | None
    """In the layout. None for an array in a static value, which is part of the layout."""
    constant: object = None


class _Visit(NamedTuple):
    slot: Slot
    name: str
    role: Role
    has_numbers: bool
    above: tuple[Slot, ...] = ()
    """The plain containers on the way from the last module, against cycles."""


def name_leaves(flat: Flat, role: Role = Role.DATA, opaque: Container[int] = ()) -> list[Named]:
    """`role` is that of the roots. `opaque` has the identities of nodes not to be entered."""
    namer = _Namer(flat, opaque)
    for slot, name in zip(flat.layout.roots, flat.layout.names, strict=True):
        namer.add(_Visit(slot, name, role, role is Role.DATA))
    return list(namer.found.values())


class _Namer:
    def __init__(self, flat: Flat, opaque: Container[int]) -> None:
        self._layout, self._objects, self._opaque = flat.layout, flat.objects, opaque
        self.found: dict[object, Named] = {}

    def add(self, root: _Visit) -> None:
        roots, optimizers = deque([root]), set()
        while roots:
            pending, seen = [roots.popleft()], set()
            while pending:
                visit = pending.pop()
                value = self._layout.value(visit.slot, self._objects)
                if statics.is_node(value):
                    if visit.slot in seen or id(value) in self._opaque:
                        continue
                    seen.add(visit.slot)
                children = list(self._enter(visit, value))
                # Only an old optimizer holds its model, which must have its other path first.
                if isinstance(value, nnx.Optimizer):
                    held = f"{visit.name}.model"
                    if visit.slot not in optimizers:
                        optimizers.add(visit.slot)
                        roots += (child for child in children if child.name == held)
                    children = [child for child in children if child.name != held]
                pending += reversed(children)

    def _enter(self, visit: _Visit, value: Any) -> Iterable[_Visit]:
        slot, name, role, has_numbers, above = visit
        if slot < 0:
            self._add_static(value, name, role)
            return ()
        entry = self._layout.entries[slot]
        if entry.kind is kinds.LEAF:
            self.found.setdefault(slot, Named([], role, has_numbers, slot)).names.append(name)
            return ()
        if slot in above or holds_no_numbers(value):
            return ()
        if flax_adapter.is_state_leaf(value):
            cls = flax_adapter.leaf_class(value)
            role = next((role for base, role in _ROLES if issubclass(cls, base)), Role.STATE)
            return [_Visit(entry.slots[0], name, role, True)]
        if entry.kind is kinds.MODULE:
            role, has_numbers, above = Role.STATE, False, ()
        else:
            has_numbers &= entry.kind is not kinds.RECORD and not isinstance(value, nnx.State)
            above = (*above, slot)
        pairs = sorted(zip(map(_step, entry.keys), entry.slots, strict=True), key=_natural)
        return [_Visit(child, name + step, role, has_numbers, above) for step, child in pairs]

    def _add_static(self, value: object, name: str, role: Role) -> None:
        """The arrays of a dataclass that is no pytree."""
        if isinstance(value, jax_adapter.ARRAY_CLASSES):
            self.found[name] = Named([name], role, False, None, value)
        elif kinds.kind_of(value) is kinds.RECORD and id(value) not in self._opaque:
            flat = walk([statics.attributes(value)], [name], [CONTEXT])
            inner = _Namer(flat, {id(value)})
            inner.add(_Visit(flat.layout.roots[0], name, role, False))
            for named in inner.found.values():
                array = named.constant if named.index is None else flat.objects[named.index]
                self.found[named.names[0]] = dataclasses.replace(named, index=None, constant=array)


def holds_no_numbers(value: object) -> bool:
    """None of the program's, that is: a function, or a pullback with its residuals."""
    kind = kinds.kind_of(value)
    if kind is kinds.MODULE:
        return False
    is_ours = callable(value) and type(value).__module__.startswith(("builtins", "jax", "compat"))
    is_opaque = isinstance(value, (jax.tree_util.Partial, *flax_adapter.GRAPH_DEFS))
    return is_ours or is_opaque or kind in (kinds.METHOD, kinds.PARTIAL)


def _step(key: object) -> str:
    """Whether 0 is an int or a string depends on the container, and so on the release."""
    text = str(key)
    return f".{text}" if text.isidentifier() else f"[{text}]"


def _natural(pair: tuple[str, object]) -> tuple[int, str]:
    step = pair[0]
    return len(step) if step[1:-1].isdecimal() else 0, step
