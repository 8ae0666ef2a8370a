"""What the graph functions share: the mode's aliasing rule, children by path key, and filters."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

from compat._core.modes import Flags
from tree_mode import flax_adapter, flax_api, jax_adapter, kinds, statics
from tree_mode.errors import ArgumentError
from tree_mode.layout import ATTRIBUTE, Flat
from tree_mode.paths import Path
from tree_mode.walk import NUMBER_TYPES, describe, walk

_CHILDLESS = statics.TEXT_LIKE | NUMBER_TYPES | {type(None)}


def checked_walk(node: Any, graph: bool | None, name: str = "node") -> Flat:
    flat = walk([node], [name])
    Flags(graph).mode().backend.check_inputs(flat.layout)
    return flat


def check_aliases(node: Any, graph: bool | None) -> None:
    """Graph mode allows every alias, and so is spared the walk."""
    if not Flags(graph).mode().backend.graph:
        checked_walk(node, graph)


def container_kind(node: Any) -> kinds.Kind | None:
    """None for what state paths end at: Variables, arrays and static values."""
    if type(node) in _CHILDLESS or flax_adapter.is_state_leaf(node):
        return None
    kind = kinds.kind_of(node)
    return None if kind is kinds.SET else kind


def children(node: Any, kind: kinds.Kind) -> dict[Any, Any]:
    """By their keys in a state path, in Flax's order."""
    entry, values = describe(node, kind, ATTRIBUTE)
    keys: Iterable[Any] = entry.keys
    if kind is kinds.MODULE and flax_adapter.path_key(entry.cls, "0") == 0:
        keys = [flax_adapter.path_key(entry.cls, key) for key in keys]
    return dict(zip(keys, values, strict=True))


def is_assignable(node: Any) -> bool:
    return isinstance(node, (flax_adapter.Node, list, MutableMapping))


def set_child(node: Any, key: Any, value: Any) -> None:
    if isinstance(node, flax_adapter.Node):
        flax_api.set_attribute(node, str(key), value)
    else:
        node[key] = value


def path_name(root: str, path: Path) -> str:
    return root + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in path)


def plain_value(leaf: Any) -> Any:
    """The array in a Variable, a leaf of a `State` or a ref. Hooks do not run."""
    value = flax_adapter.leaf_value(leaf) if flax_adapter.is_state_leaf(leaf) else leaf
    return value[...] if jax_adapter.is_ref(value) else value


def first_match(filters: Sequence[Any]) -> Callable[[Path, Any], int]:
    """A function that gives the position of the first filter that matches, or `len(filters)`."""
    takes_all = [test is ... or test is True for test in filters]
    if takes_all != sorted(takes_all):
        raise ArgumentError(
            f"`...` or `True` can only be used as the last filters, but got {tuple(filters)}."
        )
    try:
        predicates = list(enumerate(map(flax_api.to_predicate, filters)))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"A filter is a type, a tag, a function, `...` or a tuple of these, but got "
            f"{', '.join(type(test).__name__ for test in filters)}."
        ) from None

    def position(path: Path, leaf: Any) -> int:
        for number, predicate in predicates:
            if predicate(path, leaf):
                return number
        return len(predicates)

    return position
