"""`update` and `pop`. Both check everything before they change anything."""

import functools
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from typing import Any, overload

from compat._core.call.public import public
from compat._graph import flax_graphs, nodes
from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.adapters.flax import AnyState
from compat_engine.changes.targets import are_from_this_trace, check_trace_level
from compat_engine.changes.write_back import despite_interrupts
from compat_engine.errors import ArgumentError, StructureError
from compat_engine.objects import kinds
from compat_engine.objects.paths import Path, path_name, state_paths
from compat_engine.objects.walk import walk
from compat_engine.prefixes.rules import Filter


def _write_variable(variable: object, leaf: object, placed: object) -> None:
    current = flax_adapter.raw_value(variable)
    if flax_adapter.is_state_leaf(leaf):
        flax_adapter.take_metadata(variable, leaf)
    value = nodes.plain_value(leaf) if placed is None else placed
    if jax_adapter.is_ref(current):
        current[...] = value
    else:
        flax_adapter.set_raw_value(variable, value)


def _own_variable(leaf: object) -> object:
    return (
        leaf.copy() if isinstance(leaf, flax_adapter.Variable) else flax_adapter.to_variable(leaf)
    )


def _can_grow(node: object) -> bool:
    return isinstance(node, flax_adapter.Node) and isinstance(node, MutableSequence)


def _set_item(items: Any, position: int, value: object) -> None:
    if position == len(items):
        items.append(value)
    else:
        items[position] = value


class Writes:
    """The writes that put states into one node, collected and checked but not yet made."""

    def __init__(
        self,
        node: Any,
        states: Sequence[object],
        name: str = "node",
        place: Callable[[object, object], object] | None = None,
    ) -> None:
        """`place` gets a Variable and its new value, and may move that to other devices."""
        self._name, self._place = name, place
        self._steps: list[Callable[[], None]] = []
        self._targets: dict[int, object] = {}
        self._lengths: dict[int, int] = {}
        for state in states:
            if isinstance(node, flax_adapter.Variable):
                self._add_variable(node, state, ())
            else:
                self._add_container(node, state, ())
        is_watched = jax_adapter.is_tracing() or access.thread.listener
        if is_watched and not are_from_this_trace(list(self._targets.values())):
            flat = walk([node], [name])
            indices = [i for i, obj in enumerate(flat.objects) if id(obj) in self._targets]
            check_trace_level(flat, indices)

    def apply(self) -> None:
        def finish() -> None:
            while steps:
                steps[-1]()
                steps.pop()

        steps = self._steps[::-1]
        despite_interrupts(finish)

    def _mismatch(self, path: Path, problem: str) -> StructureError:
        return StructureError(
            f"The state does not fit `{path_name(self._name, path)}`: {problem}. "
            "Pass a state of an object with the same structure."
        )

    def _add_variable(self, variable: object, leaf: object, path: Path) -> None:
        if not flax_adapter.is_state_leaf(leaf) and isinstance(leaf, Mapping):
            if not leaf and isinstance(leaf, flax_adapter.State):
                return
            if jax_adapter.is_array_like(nodes.plain_value(variable)):
                raise self._mismatch(path, f"it holds an array, not the keys {list(leaf)}")
        if not jax_adapter.is_ref(flax_adapter.raw_value(variable)):
            self._targets[id(variable)] = variable
        placed = self._place(variable, nodes.plain_value(leaf)) if self._place else None
        self._steps.append(functools.partial(_write_variable, variable, leaf, placed))

    def _add_container(self, node: object, state: object, path: Path) -> None:
        kind = nodes.container_kind(node)
        if kind is None:
            raise self._mismatch(path, f"it is a {type(node).__name__}, which has no state")
        if flax_adapter.is_state_leaf(state) or not isinstance(state, Mapping):
            raise self._mismatch(path, f"Expected a subgraph, but got a {type(state).__name__}")
        present = nodes.children(node, kind)
        items = flax_adapter.state_items(state)
        if _can_grow(node) and all(str(key).isdigit() for key, _ in items):
            items = sorted(((int(key), value) for key, value in items), key=lambda item: item[0])
        for key, value in items:
            if key not in present and str(key).isdigit() and int(key) in present:
                key = int(key)  # checkpoints store positions as text
            child: Any = present.get(key)
            below = (*path, key)
            if nodes.container_kind(child):
                self._add_container(child, value, below)
            elif flax_adapter.is_variable(child):
                self._add_variable(child, value, below)
            elif jax_adapter.is_ref(child):
                self._steps.append(functools.partial(child.__setitem__, ..., value))
            else:
                self._add_assignment(node, key in present, value, below)

    def _add_assignment(self, node: object, exists: bool, value: object, path: Path) -> None:
        if isinstance(value, (dict, flax_adapter.State)):
            if not value:
                return
            raise self._mismatch(path, f"there is nothing there to take the keys {list(value)}")
        key, is_new_item = path[-1], isinstance(node, Sequence) and not exists
        if not nodes.is_assignable(node) or (is_new_item and not self._add_item(node, key)):
            raise self._mismatch(path, f"Cannot set key {key!r} on a {type(node).__name__}")
        self._targets[id(node)] = node
        value = value if isinstance(node, flax_adapter.State) else _own_variable(value)
        write = _set_item if is_new_item else nodes.set_child
        self._steps.append(functools.partial(write, node, key, value))

    def _add_item(self, items: Any, position: object) -> bool:
        """Whether the list can have this position without a gap, after the steps so far."""
        length = self._lengths.get(id(items), len(items))
        if not (_can_grow(items) and isinstance(position, int) and 0 <= position <= length):
            return False
        self._lengths[id(items)] = max(length, position + 1)
        return True


@public
def update(node: object, state: object, /, *states: object, graph: bool | None = None) -> None:
    """Write states into the node's own Variables, in place.

    A Variable that the node lacks is added as a copy. A state that does not fit, such as one for a
    missing submodule, is a `StructureError`, and then nothing is written.

    Args:
        node: A module, a Variable or a container of them.
        state: A `State`, or a nested dict of arrays. It may be partial, and may spell a position as
            text ("0"), as checkpoints do. Variables in it bring their metadata along.
        *states: More states. A later one wins.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> compat.update(layer, {"bias": jnp.arange(3.0)})
        >>> layer(jnp.zeros(2)).tolist()
        [0.0, 1.0, 2.0]
    """
    nodes.check_aliases(node, graph)
    Writes(node, [state, *states]).apply()


@overload
def pop(node: object, only: Filter, /, *, graph: bool | None = ...) -> AnyState: ...
@overload
def pop(node: object, *filters: Filter, graph: bool | None = ...) -> Any: ...
@public
def pop(node: object, *filters: Filter, graph: bool | None = None) -> Any:
    """Remove Variables, such as sown values, from some objects, and return them.

    Args:
        node: A module or a container. It is changed in place. A match that is an item of a list or
            a tuple is a `StructureError`, and then nothing is removed.
        *filters: At least one. A Variable goes to the first that matches it, and stays if none
            does. A filter is a type such as `nnx.Param`, a tag, a function `(path, variable)`, a
            tuple of these, or `...` for all the rest.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        A `State` of what was removed, or with several filters a tuple of them.

    Modes:
        The graph modes remove a shared Variable only at its first path. Tree mode raises an
        `AliasError` for it. Inside a transform, only legacy mode lets an argument lose a Variable
        that it came in with.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> layer.output = nnx.Intermediate(layer(jnp.ones(2)))
        >>> list(compat.pop(layer, nnx.Intermediate)), hasattr(layer, "output")
        (['output'], False)
    """
    if not filters:
        raise ArgumentError("Expected at least one filter, such as `pop(model, nnx.Intermediate)`.")
    position, flat = nodes.first_match(filters), nodes.checked_walk(node, graph)
    layout, paths = flat.layout, state_paths(flat.layout, flat.layout.roots[0], containers=True)
    index_at = {path: index for index, path in paths.items()}
    groups: list[list[tuple[Path, object]]] = [[] for _ in filters]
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
        groups[number].append((path, flax_adapter.state_leaf(leaf)))
        places.append((index_at[path[:-1]], path[-1]))
    check_trace_level(flat, [index for index, _ in places])

    def remove() -> None:
        for index, key in places:
            if isinstance(holder := flat.objects[index], flax_adapter.Node):
                flax_adapter.forget_attribute(holder, str(key))
            else:
                holder.pop(key, None)

    despite_interrupts(remove)
    states = tuple(map(flax_graphs.nest, groups))
    return states if len(states) > 1 else states[0]
