"""Visiting every part of some objects, children first and in the order of Flax's paths."""

from collections.abc import Callable, Iterator
from typing import Any

from compat._core.tracebacks import user_facing
from compat._graph import nodes
from compat._graph.splitting import clone
from tree_mode import flax_adapter, flax_api, jax_adapter, kinds
from tree_mode.errors import AliasError, ArgumentError
from tree_mode.paths import Path

_NODES = (flax_adapter.Node, flax_adapter.Variable)


def _open_kind(node: Any) -> kinds.Kind | None:
    """As in Flax, bound methods, partials and plain dataclasses are not looked into."""
    kind = nodes.container_kind(node)
    return None if kind is None or kind.indirect else kind


def _post_order(root: Any) -> Iterator[tuple[Path, Any]]:
    seen: dict[int, Any] = {}  # holds the objects, since a pytree may make its children anew
    stack: list[tuple[Path, Any, bool]] = [((), root, False)]
    while stack:
        path, node, is_finished = stack.pop()
        kind = None if is_finished else _open_kind(node)
        if not is_finished and (kind or isinstance(node, flax_adapter.Variable)):
            if id(node) in seen and kind is not kinds.TUPLE:
                continue
            seen[id(node)] = node
        if kind is None:
            yield path, node
            continue
        stack.append((path, node, True))
        below = reversed(nodes.children(node, kind).items())
        stack.extend([((*path, key), child, False) for key, child in below])


@user_facing
def iter_graph(node: Any, /, *, graph: bool | None = None) -> Iterator[tuple[Path, Any]]:
    """The path and value of everything in the node. What is shared comes once."""
    nodes.check_aliases(node, graph)
    return _post_order(node)


@user_facing
def iter_modules(module: Any, /, *, graph: bool | None = None) -> Iterator[tuple[Path, Any]]:
    """The path and value of each module, this one last."""
    found = iter_graph(module, graph=graph)
    return (pair for pair in found if isinstance(pair[1], flax_api.Module))


@user_facing
def iter_children(node: Any, /, *, graph: bool | None = None) -> Iterator[tuple[Any, Any]]:
    """The key and value of each module, `Rngs` or Variable that the node holds directly."""
    nodes.check_aliases(node, graph)
    if (kind := _open_kind(node)) is None:
        raise ArgumentError(f"Expected a module or a container, not a {type(node).__name__}.")
    found = nodes.children(node, kind).items()
    return (pair for pair in found if isinstance(pair[1], _NODES) or jax_adapter.is_ref(pair[1]))


def _with_children(node: Any, kind: kinds.Kind, changed: dict[Any, Any]) -> Any:
    if not kind.mutable:
        aux, keys, values = kind.split(node)
        values = [changed.get(key, value) for key, value in zip(keys, values, strict=True)]
        return kind.build(type(node), aux, keys, values)
    for key, value in changed.items():
        nodes.set_child(node, key, value)
    return node


@user_facing
def recursive_map(f: Callable[[Path, Any], Any], node: Any, /, *, graph: bool | None = None) -> Any:
    """A copy in which each part is replaced by `f(path, part)`, children first.

    `f` gets copies of the modules, but the node's own Variables. What is shared is mapped once.
    """
    started: dict[int, Any] = {}
    results: dict[int, Any] = {}

    def visit(path: Path, part: Any) -> Any:
        kind, identity = _open_kind(part), id(part)
        if identity in results:
            return results[identity]
        if identity in started:
            raise AliasError(
                f"Found cycle in the graph at `{nodes.path_name('node', path)}`, so children "
                "cannot be mapped first. Edit a `compat.clone` through `compat.iter_graph`."
            )
        if isinstance(part, _NODES) or (kind and kind.mutable):
            started[identity] = part
        if kind:
            before = nodes.children(part, kind)
            after = {key: visit((*path, key), child) for key, child in before.items()}
            if changed := {key: new for key, new in after.items() if new is not before[key]}:
                part = _with_children(part, kind, changed)
        result = f(path, part)
        if identity in started:
            results[identity] = result
        return result

    return visit((), clone(node, variables=False, graph=graph))
