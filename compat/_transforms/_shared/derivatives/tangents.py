"""Between flat derivatives and the forms that users see: a `State`, or the objects themselves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import ArgumentError
from compat_engine.objects import kinds
from compat_engine.objects.layout import ATTRIBUTE, PLAIN, Layout, Slot
from compat_engine.objects.paths import state_paths
from compat_engine.objects.rebuild import rebuild_below, sorted_below
from compat_engine.objects.walk import walk

State = flax_adapter.nnx.State


def zero_tangent(like: Any) -> object:
    if not jax_adapter.is_differentiable(like):
        return np.zeros(np.shape(like), jax.dtypes.float0)
    zeros = jnp.zeros(np.shape(like), jax_adapter.dtype_of(like))
    sharding = jax_adapter.explicit_sharding(like)
    zeros = zeros if sharding is None else jax_adapter.with_sharding(zeros, sharding)
    return jax_adapter.varying_like(zeros, like)


def as_states(
    layout: Layout,
    slots: Sequence[Slot],
    leaves: Mapping[int, object],
    is_selected: Callable[[int], object] = lambda _: True,
    filter_states: bool = False,
) -> list[object]:
    """Each module becomes a `State`. A shared Variable appears once, under its first path."""
    entries = layout.entries
    below = layout.derived(sorted_below, *slots)
    variables = [i for i in below if entries[i].kind in kinds.VARIABLES and is_selected(i)]
    copies = map(flax_adapter.state_leaf, rebuild_below(layout, variables, leaves))
    unused = dict(zip(variables, copies, strict=True))
    filter_states = filter_states and flax_adapter.STATE_HOLDS_VARIABLES

    def state_of(root: int) -> object:
        nested: dict[object, Any] = {}
        for index, path in layout.derived(state_paths, root).items():
            if index in unused or (index in leaves and is_selected(index)):
                level = nested
                for key in path[:-1]:
                    level = level.setdefault(key, {})
                level[path[-1]] = unused.pop(index) if index in unused else leaves[index]
        return State(nested)

    def view(slot: Slot) -> object:
        if slot < 0:
            return layout.statics[~slot]
        entry = entries[slot]
        if entry.kind is kinds.LEAF:
            return leaves.get(slot)
        if entry.kind in kinds.VARIABLES:
            return unused.pop(slot) if slot in unused else State({})
        if entry.kind is kinds.MODULE or (filter_states and entry.cls is State):
            return state_of(slot)
        children = dict(zip(entry.keys, map(view, entry.slots), strict=True))
        return entry.kind.build(
            entry.cls, entry.aux, entry.order, [children[k] for k in entry.order]
        )

    return list(map(view, slots))


def read_tangents(
    layout: Layout, slots: Sequence[Slot], tangents: Sequence[Any], add_shared: bool
) -> dict[int, object]:
    """The tangent of each leaf that has one, found by path. An explicit None stands for zero.

    A module's tangent may be a module or a `State`, and a Variable's a Variable or an array.
    """
    found: dict[int, Any] = {}
    seen: dict[tuple[int, int], object] = {}
    stack = list(zip(slots, tangents, strict=True))[::-1]
    while stack:
        slot, tangent = stack.pop()
        if slot < 0 or (slot, id(tangent)) in seen or (isinstance(tangent, State) and not tangent):
            continue
        entry = layout.entries[slot]
        if not isinstance(tangent, jax_adapter.ARRAY_CLASSES):
            seen[slot, id(tangent)] = tangent
        is_wrapper = flax_adapter.is_state_leaf_class(entry.cls)
        if (is_wrapper or entry.kind is kinds.LEAF) and flax_adapter.is_state_leaf(tangent):
            tangent = flax_adapter.leaf_value(tangent)
        if tangent is None:
            found = dict.fromkeys(layout.leaves_below(slot)) | found
        elif is_wrapper:
            stack.append((entry.slots[0], tangent))
        elif entry.kind is not kinds.LEAF:
            stack += reversed(_children(layout, slot, tangent))
        elif not isinstance(tangent, jax_adapter.ARRAY_CLASSES) and not jax_adapter.is_array_like(
            tangent
        ):
            raise _misfit(layout, slot, f"is a {type(tangent).__name__}, not an array")
        elif found.get(slot) is None:
            found[slot] = tangent[...] if jax_adapter.is_ref(tangent) else tangent
        elif add_shared and jax_adapter.is_differentiable(tangent):
            found[slot] = found[slot] + tangent
    return found


def _children(layout: Layout, index: int, tangent: object) -> list[tuple[Slot, object]]:
    entry, kind = layout.entries[index], kinds.kind_of(tangent)
    if kind is None:
        raise _misfit(
            layout, index, f"is {jax_adapter.describe(tangent)}, not a {entry.cls.__name__}"
        )
    _, keys, values = kind.split(tangent)
    paths = (flax_adapter.path_key(type(tangent), key) for key in keys)
    given = dict(zip(paths, values, strict=True))
    paths = (flax_adapter.path_key(entry.cls, key) for key in entry.keys)
    slots = dict(zip(paths, entry.slots, strict=True))
    extra = given.keys() - slots.keys()
    if kind is kinds.MODULE:  # its static attributes do not matter
        extra = {key for key in extra if walk([given[key]], [""], [ATTRIBUTE]).leaves}
    if extra:
        raise _misfit(layout, index, f"has the unknown keys {sorted(extra, key=str)}")
    return [(slot, given[key]) for key, slot in slots.items() if key in given]


def _misfit(layout: Layout, index: int, problem: str) -> ArgumentError:
    return ArgumentError(f"The derivative for `{layout.name(index)}` {problem}.")


def check_integer_tangents(
    layout: Layout, found: Mapping[int, Any], values: Sequence[object]
) -> None:
    """Refuse a tangent that would be dropped. A module's may have any integers for its counters."""
    for index, tangent in found.items():
        value = values[index]
        if tangent is None or jax_adapter.is_differentiable(value):
            continue
        is_known = not isinstance(tangent, jax_adapter.Tracer)
        if layout.entries[index].context & PLAIN:
            is_integer = jnp.issubdtype(jax_adapter.dtype_of(tangent), jnp.integer)
            is_nonzero = is_integer and is_known and np.any(tangent)
            is_dropped = jax_adapter.is_differentiable(tangent) or is_nonzero
        else:
            is_rng = issubclass(layout.entries[layout.holder(index)].cls, flax_adapter.nnx.RngState)
            is_float = jax_adapter.is_differentiable(tangent)
            is_dropped = is_float and not is_rng and (not is_known or np.any(tangent))
        if is_dropped:
            described = jax_adapter.describe(tangent), jax_adapter.describe(value)
            problem = f"is {described[0]}, but the value is {described[1]}, which has none"
            raise _misfit(layout, index, f"{problem}. Make the value a float, or give None")


def require_tangent(layout: Layout, index: int, found: Mapping[int, Any], like: Any) -> object:
    """The leaf's tangent, which must have been given and must have its shape."""
    if index not in found:
        raise _misfit(layout, index, "is missing. Give an array, or None for zero")
    tangent = found[index]
    if tangent is not None and np.shape(tangent) != np.shape(like):
        described = jax_adapter.describe(tangent), jax_adapter.describe(like)
        raise _misfit(layout, index, f"is {described[0]}, but the value is {described[1]}")
    return tangent


def complete(
    layout: Layout, indices: Sequence[int], found: Mapping[int, object], likes: Sequence[object]
) -> list[object]:
    """A tangent for each of these leaves. It is zero for state that a `State` left out."""
    tangents = []
    for index, like in zip(indices, likes, strict=True):
        is_needed = index in found or layout.entries[index].context & PLAIN
        is_needed = is_needed and jax_adapter.is_differentiable(like)
        tangent = require_tangent(layout, index, found, like) if is_needed else None
        tangents.append(zero_tangent(like) if tangent is None else tangent)
    return tangents
