"""Assigning state to a module's attribute in a way that every Flax accepts."""

from typing import Any

import jax

from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.adapters.flax import Node, Variable


def data(value: object) -> Any:
    return flax_adapter.mark_data(value) if flax_adapter.mark_data else value


def _is_state(value: object) -> bool:
    return isinstance(value, (Node, Variable, *jax_adapter.ARRAY_CLASSES))


def holds_state(value: object) -> bool:
    return any(map(_is_state, jax.tree.leaves(value, is_leaf=_is_state)))


def set_attribute(module: object, name: str, value: object) -> None:
    """Assign, even if the attribute was static and the value holds state."""
    setattr(module, name, data(value) if holds_state(value) else value)
