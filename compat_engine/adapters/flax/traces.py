"""The trace that an object was made in, and the functions of Flax that read or write it."""

from types import CodeType
from typing import Any

import flax.core
import flax.errors
import flax.nnx

from compat_engine.adapters.flax.modules import STATE_KEY
from compat_engine.adapters.flax.variables import STATE_HOLDS_VARIABLES, VALUE_FIELD, Variable, nnx

TraceState: Any = nnx.tracers.TraceState
TraceContextError = flax.errors.TraceContextError

_get, _set = object.__getattribute__, object.__setattr__


def trace_state_of(node: object) -> object:
    """The `TraceState` of the trace in which a module or Variable was made. None until it is."""
    try:
        holder = node if issubclass(type(node), Variable) else _get(node, STATE_KEY)
        return _get(holder, "_trace_state")
    except AttributeError:
        return None


def created_at(node: object) -> object:
    state = trace_state_of(node)
    return TraceState() if state is None else state


def checks_trace_level() -> bool:
    """Up to Flax 0.10.4, `TraceState.is_valid` always says yes."""
    foreign = TraceState()
    _set(foreign, "_jax_trace", None)
    return not foreign.is_valid()


def is_from_this_trace(state: Any) -> bool:
    return bool(state.jax_trace == nnx.tracers.current_jax_trace())


UNCHECKED_WRITERS = ("update_from_state", "copy_from") if VALUE_FIELD == "raw_value" else ()
"""The methods of a Variable that, up to Flax 0.12.0, may not ask `TraceState.is_valid`."""


_WRITERS = frozenset(
    {"__setattr__", "__delattr__", "__setitem__", "_setattr", "copy_from", "update_from_state"}
    | {"set_value", "set_raw_value", "set_metadata", "del_metadata"}
    | {"_graph_node_set_key", "_graph_node_pop_key", "_graph_node_clear", "_graph_node_init"}
)


def is_writer(code: CodeType) -> bool:
    """Whether this function of Flax's changes its first argument."""
    is_setter = code.co_argcount == 2 and code.co_name in ("value", "raw_value")
    return is_setter or code.co_name in _WRITERS


def is_copier(code: CodeType) -> bool:
    """Whether this method of a Variable makes another one from it."""
    return code.co_name in ("copy", "replace")


def reads_values_unseen(code: CodeType) -> bool:
    """Whether Flax goes on to read this module's Variables without calling their methods."""
    return not STATE_HOLDS_VARIABLES and code.co_name == "_graph_node_flatten"
