"""Visiting every part of some objects, children first and in the order of Flax's paths."""

from collections.abc import Callable, Iterator
from typing import Any

from compat._core.call.public import public
from compat._graph import nodes
from compat._graph.splitting import clone
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import AliasError, ArgumentError
from compat_engine.objects import kinds
from compat_engine.objects.paths import Path, path_name

_NODES = (flax_adapter.Node, flax_adapter.Variable)


def _open_kind(node: object) -> kinds.Kind | None:
    """As in Flax, bound methods, partials and plain dataclasses are not looked into."""
    kind = nodes.container_kind(node)
    return None if kind is None or kind.indirect else kind


def _post_order(root: object) -> Iterator[tuple[Path, object]]:
    seen: dict[int, object] = {}  # holds the objects, since a pytree may make its children anew
    stack: list[tuple[Path, object, bool]] = [((), root, False)]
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


@public
def iter_graph(node: object, /, *, graph: bool | None = None) -> Iterator[tuple[Path, Any]]:
    """Visit everything in some objects: modules, containers, Variables and static values.

    Args:
        node: A module, a Variable or a container of them.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        An iterator of `(path, value)`, in which a path is a tuple of keys. Children come in the
        order of the state paths and before their parent, so `node` is last.

    Modes:
        The graph modes visit a shared module or Variable once, under its first path. Tree mode
        raises an `AliasError` for it.

    Example:
        >>> found = compat.iter_graph({"head": nnx.Linear(2, 3, rngs=nnx.Rngs(0))})
        >>> {path: value[...].shape for path, value in found if isinstance(value, nnx.Param)}
        {('head', 'bias'): (3,), ('head', 'kernel'): (2, 3)}
    """
    nodes.check_aliases(node, graph)
    return _post_order(node)


@public
def iter_modules(module: object, /, *, graph: bool | None = None) -> Iterator[tuple[Path, Any]]:
    """Visit the modules in some objects, at any depth.

    Args:
        module: A module, or a container of modules.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        An iterator of `(path, module)`, in which a path is a tuple of keys. Children come before
        their parent, so a module that you pass is last.

    Modes:
        The graph modes visit a shared module or Variable once, under its first path. Tree mode
        raises an `AliasError` for it.

    Example:
        >>> model = compat.Dict(blocks=compat.List([nnx.Dropout(0.5)]))
        >>> [(path, type(module).__name__) for path, module in compat.iter_modules(model)]
        [(('blocks', 0), 'Dropout'), (('blocks',), 'List'), ((), 'Dict')]
    """
    found = iter_graph(module, graph=graph)
    return (pair for pair in found if isinstance(pair[1], flax_adapter.nnx.Module))


@public
def iter_children(node: object, /, *, graph: bool | None = None) -> Iterator[tuple[Any, Any]]:
    """Visit the modules, `Rngs` and Variables that a node holds directly.

    Args:
        node: A module or a container. Plain containers inside it are skipped.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        An iterator of `(key, child)`, in the order of the state paths.

    Modes:
        The graph modes give a shared child under each of its keys. Tree mode raises an `AliasError`
        for a shared object at any depth.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> [(key, type(child).__name__) for key, child in compat.iter_children(layer)]
        [('bias', 'Param'), ('kernel', 'Param')]
    """
    nodes.check_aliases(node, graph)
    if (kind := _open_kind(node)) is None:
        raise ArgumentError(f"Expected a module or a container, not a {type(node).__name__}.")
    found = nodes.children(node, kind).items()
    return (pair for pair in found if isinstance(pair[1], _NODES) or jax_adapter.is_ref(pair[1]))


def _with_children(node: object, kind: kinds.Kind, changed: dict[object, object]) -> object:
    if not kind.mutable:
        aux, keys, values = kind.split(node)
        values = [changed.get(key, value) for key, value in zip(keys, values, strict=True)]
        return kind.build(type(node), aux, keys, values)
    for key, value in changed.items():
        nodes.set_child(node, key, value)
    return node


@public
def recursive_map(
    f: Callable[[Path, Any], Any], node: object, /, *, graph: bool | None = None
) -> Any:
    """Make a copy in which each part is replaced by what a function returns for it.

    Args:
        f: Called as `f(path, part)` for everything that `iter_graph` visits, children first. It
            returns the part or its replacement. It gets copies of the modules, which it may change,
            but the node's own Variables.
        node: A module, a Variable or a container of them. A cycle in it is an `AliasError`.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        What `f` returns for the copy of `node` itself.

    Modes:
        The graph modes map a shared module or Variable once, and keep it shared. Tree mode raises
        an `AliasError` for it.

    Example:
        >>> def halve_rate(path, part):
        ...     return nnx.Dropout(part.rate / 2) if isinstance(part, nnx.Dropout) else part
        >>> model = compat.Dict(dropout=nnx.Dropout(0.5))
        >>> compat.recursive_map(halve_rate, model).dropout.rate, model.dropout.rate
        (0.25, 0.5)
    """
    started: dict[int, object] = {}
    results: dict[int, object] = {}

    def visit(path: Path, part: object) -> object:
        kind, identity = _open_kind(part), id(part)
        if identity in results:
            return results[identity]
        if identity in started:
            raise AliasError(
                f"Found cycle in the graph at `{path_name('node', path)}`, so children "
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
