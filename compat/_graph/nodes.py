"""What the graph functions share: the mode's aliasing rule, children by path key, and filters."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any

from compat._core.modes.choice import Flags
from compat._graph.planned_flatten import Flattened
from compat_engine.adapters import access, flax as flax_adapter, jax_adapter
from compat_engine.errors import ArgumentError
from compat_engine.objects import kinds
from compat_engine.objects.layout import ATTRIBUTE, ROOT, Flat
from compat_engine.objects.paths import Path
from compat_engine.objects.walk import SCALAR_TYPES, describe
from compat_engine.plan import shared


def checked_walk(node: object, graph: bool | None, name: str = "node") -> Flat:
    flat = shared.flatten([node], [name], [ROOT])
    Flags(graph).mode().backend.check_inputs(flat.layout)
    return flat


def check_aliases(node: object, graph: bool | None) -> Flattened:
    flattened = Flattened(node)
    Flags(graph).mode().backend.check_node(flattened.layout)
    return flattened


def container_kind(node: object) -> kinds.Kind | None:
    """None for what state paths end at: Variables, arrays and static values."""
    if type(node) in SCALAR_TYPES or flax_adapter.is_state_leaf(node):
        return None
    kind = kinds.kind_of(node)
    return None if kind is kinds.SET else kind


def children(node: object, kind: kinds.Kind) -> dict[object, object]:
    """By their keys in a state path, in Flax's order."""
    access.note_read([node])
    entry, values = describe(node, kind, ATTRIBUTE)
    keys: Iterable[object] = entry.keys
    if kind is kinds.MODULE and flax_adapter.path_key(entry.cls, "0") == 0:
        keys = [flax_adapter.path_key(entry.cls, key) for key in keys]
    return dict(zip(keys, values, strict=True))


def is_assignable(node: object) -> bool:
    return isinstance(node, (flax_adapter.Node, list, MutableMapping))


def set_child(node: Any, key: object, value: object) -> None:
    if isinstance(node, flax_adapter.Node):
        flax_adapter.set_attribute(node, str(key), value)
    else:
        node[key] = value


def plain_value(leaf: object) -> Any:
    """The array in a Variable, a leaf of a `State` or a ref. Hooks do not run."""
    value = flax_adapter.unwrapped(leaf)
    return value[...] if jax_adapter.is_ref(value) else value


def first_match(filters: Sequence[object]) -> Callable[[Path, object], int]:
    """A function that gives the position of the first filter that matches, or `len(filters)`."""
    takes_all = [test is ... or test is True for test in filters]
    if takes_all != sorted(takes_all):
        raise ArgumentError(
            f"`...` or `True` can only be used as the last filters, but got {tuple(filters)}."
        )
    try:
        predicates = list(enumerate(map(flax_adapter.to_predicate, filters)))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"A filter is a type, a tag, a function, `...` or a tuple of these, but got "
            f"{', '.join(type(test).__name__ for test in filters)}."
        ) from None

    def position(path: Path, leaf: object) -> int:
        for number, predicate in predicates:
            if predicate(path, leaf):
                return number
        return len(predicates)

    return position
