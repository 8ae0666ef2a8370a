"""`update` and `pop`. Both check everything before they change anything."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compat._core.tracebacks import user_facing
from compat._graph import nodes
from tree_mode import flax_adapter, flax_api, jax_adapter, kinds
from tree_mode.errors import ArgumentError, StructureError
from tree_mode.paths import Path, state_paths
from tree_mode.walk import walk
from tree_mode.writeback import check_trace_level


def _write_variable(variable: Any, leaf: Any) -> None:
    current = flax_adapter.raw_value(variable)
    if flax_adapter.is_state_leaf(leaf):
        flax_api.take_metadata(variable, leaf)
    value = nodes.plain_value(leaf)
    if jax_adapter.is_ref(current):
        current[...] = value
    else:
        flax_adapter.set_raw_value(variable, value)


def _own_variable(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, flax_adapter.Variable) else flax_api.to_variable(leaf)


class Writes:
    """The writes that put states into one node, collected and checked but not yet made."""

    def __init__(self, node: Any, states: Sequence[Any], name: str = "node") -> None:
        self._name = name
        self._steps: list[Callable[[], None]] = []
        self._targets: set[int] = set()
        for state in states:
            if isinstance(node, flax_adapter.Variable):
                self._add_variable(node, state, ())
            else:
                self._add_container(node, state, ())
        if jax_adapter.is_tracing():
            flat = walk([node], [name])
            indices = [i for i, obj in enumerate(flat.objects) if id(obj) in self._targets]
            check_trace_level(flat, indices)

    def apply(self) -> None:
        for step in self._steps:
            step()

    def _mismatch(self, path: Path, problem: str) -> StructureError:
        return StructureError(
            f"The state does not fit `{nodes.path_name(self._name, path)}`: {problem}. "
            "Pass a state of an object with the same structure."
        )

    def _add_variable(self, variable: Any, leaf: Any, path: Path) -> None:
        if not flax_adapter.is_state_leaf(leaf) and isinstance(leaf, Mapping):
            if not leaf and isinstance(leaf, flax_api.State):
                return
            if jax_adapter.is_array_like(nodes.plain_value(variable)):
                raise self._mismatch(path, f"it holds an array, not the keys {list(leaf)}")
        if not jax_adapter.is_ref(flax_adapter.raw_value(variable)):
            self._targets.add(id(variable))
        self._steps.append(functools.partial(_write_variable, variable, leaf))

    def _add_container(self, node: Any, state: Any, path: Path) -> None:
        kind = nodes.container_kind(node)
        if kind is None:
            raise self._mismatch(path, f"it is a {type(node).__name__}, which has no state")
        if flax_adapter.is_state_leaf(state) or not isinstance(state, Mapping):
            raise self._mismatch(path, f"Expected a subgraph, but got a {type(state).__name__}")
        present = nodes.children(node, kind)
        for key, value in flax_api.state_items(state):
            if key not in present and str(key).isdigit() and int(key) in present:
                key = int(key)  # checkpoints store positions as text
            child: Any = present.get(key)
            below = (*path, key)
            if isinstance(child, flax_adapter.Variable):
                self._add_variable(child, value, below)
            elif nodes.container_kind(child):
                self._add_container(child, value, below)
            elif jax_adapter.is_ref(child):
                self._steps.append(functools.partial(child.__setitem__, ..., value))
            else:
                self._add_assignment(node, key in present, value, below)

    def _add_assignment(self, node: Any, exists: bool, value: Any, path: Path) -> None:
        if isinstance(value, (dict, flax_api.State)):
            if not value:
                return
            raise self._mismatch(path, f"there is nothing there to take the keys {list(value)}")
        if not nodes.is_assignable(node) or (isinstance(node, Sequence) and not exists):
            raise self._mismatch(path, f"Cannot set key {path[-1]!r} on a {type(node).__name__}")
        self._targets.add(id(node))
        value = value if isinstance(node, flax_api.State) else _own_variable(value)
        self._steps.append(functools.partial(nodes.set_child, node, path[-1], value))


@user_facing
def update(node: Any, state: Any, /, *states: Any, graph: bool | None = None) -> None:
    """Write the states into the node's own Variables. A later state wins."""
    nodes.check_aliases(node, graph)
    Writes(node, [state, *states]).apply()


@user_facing
def pop(node: Any, *filters: Any, graph: bool | None = None) -> Any:
    """Remove the Variables that match, and return them as one `State` for each filter."""
    if not filters:
        raise ArgumentError("Expected at least one filter, such as `pop(model, nnx.Intermediate)`.")
    position, flat = nodes.first_match(filters), nodes.checked_walk(node, graph)
    layout, paths = flat.layout, state_paths(flat.layout, flat.layout.roots[0], containers=True)
    index_at = {path: index for index, path in paths.items()}
    groups: list[list[tuple[Path, Any]]] = [[] for _ in filters]
    places = []
    for index, path in paths.items():
        leaf, is_variable = flat.objects[index], layout.entries[index].kind in kinds.VARIABLES
        if not (is_variable or isinstance(leaf, jax_adapter.ARRAY_CLASSES)):
            continue
        if (number := position(path, leaf)) == len(filters):
            continue
        holder = flat.objects[index_at[path[:-1]]]
        if isinstance(holder, Sequence) or not nodes.is_assignable(holder):
            raise StructureError(
                f"Cannot pop `{layout.name(index)}` from a {type(holder).__name__}. Keep it in an "
                "attribute or a dict, or read it with `compat.state`."
            )
        groups[number].append((path, flax_adapter.state_leaf(leaf) if is_variable else leaf))
        places.append((index_at[path[:-1]], path[-1]))
    check_trace_level(flat, [index for index, _ in places])
    for index, key in places:
        if isinstance(holder := flat.objects[index], flax_adapter.Node):
            flax_api.forget_attribute(holder, str(key))
        else:
            del holder[key]
    states = tuple(map(flax_api.nest, groups))
    return states if len(states) > 1 else states[0]
