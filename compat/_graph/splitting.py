"""From objects to Flax's `GraphDef` and `State`, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np

from compat._core.call.public import public
from compat._graph import flax_graphs, nodes
from compat._graph.planned_flatten import Flattened
from compat._transforms._shared import stored_layers
from compat._transforms.eval_shape import eval_shape
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.adapters.flax import AnyState, GraphDef
from compat_engine.errors import ArgumentError, StructureError
from compat_engine.objects import kinds
from compat_engine.objects.layout import Flat, listing
from compat_engine.objects.paths import Path, path_name
from compat_engine.objects.rebuild import rebuild, rebuild_around, roots_of
from compat_engine.objects.walk import walk
from compat_engine.prefixes.rules import Filter

A = TypeVar("A")


def _copy(flat: Flat, arrays: bool = False) -> object:
    """New modules and Variables. A ref is written in place, so it is always made anew."""
    refs: dict[int, object] = {}

    def copy_leaf(leaf: Any) -> object:
        if jax_adapter.is_ref(leaf):
            if id(leaf) not in refs:
                refs[id(leaf)] = jax_adapter.new_ref(leaf[...])
            return refs[id(leaf)]
        if arrays and isinstance(leaf, (jax.Array, np.ndarray)):
            return leaf.copy() if isinstance(leaf, np.ndarray) else jnp.copy(leaf)
        return leaf

    return roots_of(rebuild(flat.layout, list(map(copy_leaf, flat.leaves))))[0]


def _flattened(node: object, graph: bool | None, copy: bool = False) -> Flattened:
    if copy:
        return Flattened(_copy(nodes.checked_walk(node, graph)))
    return nodes.check_aliases(node, graph)


def _partition(
    node: object, pairs: flax_graphs.Pairs, filters: Sequence[object]
) -> Sequence[flax_graphs.Pairs]:
    """The pairs of each filter, and last those that no filter matches."""
    if not filters:
        return [pairs, []]
    position = nodes.first_match(filters)
    if any("args" in path for path, _ in pairs):  # only then is a walk worth its time
        flat = walk([node], ["node"])
        stored_layers.check_filter(flat, flat.layout.roots[0], position)
    groups: list[list[tuple[Path, object]]] = [[] for _ in range(len(filters) + 1)]
    for pair in pairs:
        groups[position(*pair)].append(pair)
    return groups


@public
def flatten(
    node: object,
    /,
    *,
    with_paths: bool = True,
    ref_index: object = None,
    ref_outer_index: object = None,
    graph: bool | None = None,
) -> tuple[Any, Any]:
    """Take objects apart into their structure and a flat sequence of their state.

    Args:
        node: A module, a Variable or a container of them.
        with_paths: Whether each leaf comes with its path.
        ref_index: Passed to Flax's `flatten`: a `RefMap` in which it numbers the objects it meets.
        ref_outer_index: Passed to Flax's `flatten`: a `RefMap` of the objects' numbers in an
            enclosing graph. A Flax that lacks this option gives an `UnsupportedError`.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        The `GraphDef` and the `(path, leaf)` pairs, sorted by path. Without paths, the `GraphDef`
        and a list of the bare values. `merge` takes either.

    Modes:
        The graph modes list a shared Variable once, under its first path in sorted order. Tree mode
        raises an `AliasError` for a shared object or a cycle.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> graphdef, pairs = compat.flatten(layer)
        >>> [path for path, leaf in pairs]
        [('bias',), ('kernel',)]
        >>> graphdef, values = compat.flatten(layer, with_paths=False)
        >>> [value.shape for value in values]
        [(3,), (2, 3)]
    """
    nodes.check_aliases(node, graph)
    maps = {"ref_index": ref_index, "ref_outer_index": ref_outer_index}
    definition, pairs = flax_graphs.flatten(
        node, **{k: v for k, v in maps.items() if v is not None}
    )
    if with_paths:
        return definition, pairs
    return definition, [flax_adapter.unwrapped(leaf) for _, leaf in pairs]


@public
def graphdef(node: A, /, *, graph: bool | None = None) -> GraphDef[A]:
    """Get everything about some objects except their state: classes, static values and sharing.

    Args:
        node: A module, a Variable or a container of them.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        The `GraphDef` that `split` would return, for `merge`.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> zeros = jax.tree.map(jnp.zeros_like, compat.state(layer))
        >>> compat.merge(compat.graphdef(layer), zeros)(jnp.ones(2)).tolist()
        [0.0, 0.0, 0.0]
    """
    return cast("GraphDef[A]", _flattened(node, graph).definition_and_pairs()[0])


@overload
def split(
    node: A, only: Filter = ..., /, *, graph: bool | None = ..., copy: bool = ...
) -> tuple[GraphDef[A], AnyState]: ...
@overload
def split(
    node: A, first: Filter, second: Filter, /, *, graph: bool | None = ..., copy: bool = ...
) -> tuple[GraphDef[A], AnyState, AnyState]: ...
@overload
def split(
    node: A,
    first: Filter,
    second: Filter,
    third: Filter,
    /,
    *,
    graph: bool | None = ...,
    copy: bool = ...,
) -> tuple[GraphDef[A], AnyState, AnyState, AnyState]: ...
@overload
def split(
    node: object, *filters: Filter, graph: bool | None = ..., copy: bool = ...
) -> tuple[Any, ...]: ...
@public
def split(
    node: object, *filters: Filter, graph: bool | None = None, copy: bool = False
) -> tuple[Any, ...]:
    """Take objects apart into their structure and their state, which plain JAX can handle.

    Args:
        node: A module, a Variable or a container of them.
        *filters: One for each `State`. A Variable goes to the first that matches it, and one must.
            A filter is a type such as `nnx.Param`, a tag, a function `(path, variable)`, a tuple of
            these, or `...` for all the rest.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        copy: Whether to copy the Variables, so that later writes to `node` do not show in the
            result. Without it, they do show from Flax 0.11. No array is copied.

    Returns:
        The `GraphDef`, then a `State` for each filter, or a single one without filters. `merge`
        puts them together again.

    Modes:
        The graph modes list a shared Variable once, under its first path in sorted order. Tree mode
        raises an `AliasError` for a shared object or a cycle.

    Example:
        >>> norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
        >>> graphdef, params, rest = compat.split(norm, nnx.Param, ...)
        >>> list(params), list(rest)
        (['bias', 'scale'], ['mean', 'var'])
    """
    definition, pairs = _flattened(node, graph, copy).definition_and_pairs()
    *groups, rest = _partition(node, pairs, filters)
    if rest:
        names = listing(path_name("node", path) for path, _ in rest)
        raise ArgumentError(
            f"Non-exhaustive filters: none of them matches{names}Add a last filter `...` for these."
        )
    return definition, *map(flax_graphs.nest, groups)


@overload
def state(
    node: object, only: Filter = ..., /, *, graph: bool | None = ..., copy: bool = ...
) -> AnyState: ...
@overload
def state(
    node: object,
    first: Filter,
    second: Filter,
    /,
    *filters: Filter,
    graph: bool | None = ...,
    copy: bool = ...,
) -> tuple[AnyState, ...]: ...
@overload
def state(node: object, *filters: Filter, graph: bool | None = ..., copy: bool = ...) -> Any: ...
@public
def state(node: object, *filters: Filter, graph: bool | None = None, copy: bool = False) -> Any:
    """Get the Variables and arrays of some objects as a `State`, a mapping nested like them.

    Args:
        node: A module, a Variable or a container of them.
        *filters: One for each `State`. A Variable goes to the first that matches it, and is left
            out if none does. A filter is a type such as `nnx.Param`, a tag, a function
            `(path, variable)`, a tuple of these, or `...` for all the rest.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        copy: Whether to copy the Variables, so that later writes to `node` do not show in the
            result. Without it, they do show from Flax 0.11. No array is copied.

    Returns:
        A `State`, or with several filters a tuple of them.

    Modes:
        The graph modes list a shared Variable once, under its first path in sorted order. Tree mode
        raises an `AliasError` for a shared object or a cycle.

    Example:
        >>> norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> before = compat.state(norm, nnx.BatchStat, copy=True)
        >>> y = norm(jnp.full((4, 1), 6.0))  # changes the statistics, but not the copy
        >>> list(before), [leaf.tolist() for leaf in jax.tree.leaves(before)]
        (['mean', 'var'], [[0.0], [1.0]])
    """
    pairs = _flattened(node, graph, copy).pairs()
    states = tuple(map(flax_graphs.nest, _partition(node, pairs, filters)[:-1]))
    return states if len(states) > 1 else states[0]


@overload
def merge(
    graphdef: GraphDef[A],
    /,
    *states: object,
    copy: bool = ...,
    recreate_variables: bool = ...,
    graph: bool | None = ...,
) -> A: ...
@overload
def merge(
    graphdef: object,
    /,
    *states: object,
    copy: bool = ...,
    recreate_variables: bool = ...,
    graph: bool | None = ...,
) -> Any: ...
@public
def merge(
    graphdef: object,
    /,
    *states: object,
    copy: bool = False,
    recreate_variables: bool = True,
    graph: bool | None = None,
) -> Any:
    """Build objects from the structure and the state that `split` took apart.

    Args:
        graphdef: The `GraphDef`, from `split`, `flatten` or `compat.graphdef`.
        *states: States that together have every leaf, or the second result of `flatten`.
        copy: Whether the result gets its own Variables, so that writes to it do not show in the
            states. Without it, that depends on the Flax release. No array is copied.
        recreate_variables: Whether a bare array in the place of a Variable becomes a Variable.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        New objects of the types that were split.

    Modes:
        The graph modes restore shared objects and cycles. Tree mode raises an `AliasError` for
        them.

    Example:
        >>> graphdef, params = compat.split(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> @jax.jit
        ... def apply(params, x):
        ...     return compat.merge(graphdef, params)(x)
        >>> apply(params, jnp.ones(2)).shape
        (3,)
    """
    if not flax_adapter.is_graphdef(graphdef):
        raise ArgumentError(f"`merge` takes a GraphDef first, not a {type(graphdef).__name__}.")
    if not states and not isinstance(graphdef, Mapping):
        raise ArgumentError("`merge` needs the states too: call `merge(graphdef, *states)`.")
    try:
        node = flax_graphs.merge(graphdef, states, recreate_variables)
    except ValueError as error:
        raise StructureError(
            f"The states do not fit the GraphDef: {str(error).rstrip('.')}. "
            "Pass every state that `split` returned, each once."
        ) from None
    if copy:
        return _copy(nodes.checked_walk(node, graph))
    nodes.check_aliases(node, graph)
    return node


@public
def clone(node: A, variables: bool = True, *, arrays: bool = False, graph: bool | None = None) -> A:
    """Copy some objects, with the same sharing inside the copy.

    Args:
        node: A module, a Variable or a container of them.
        variables: Whether the copy gets its own Variables. If not, writes to one show in the other.
        arrays: Whether it gets its own arrays too. That costs memory, but the copy then outlives a
            donation of `node`. It needs `variables=True`.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        The copy. Its modules are always new.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> snapshot = compat.clone(norm)
        >>> y = norm(jnp.full((4, 1), 6.0))
        >>> norm.mean[...].tolist(), snapshot.mean[...].tolist()
        ([3.0], [0.0])
    """
    if arrays and not variables:
        raise ArgumentError("`arrays=True` needs `variables=True`: the Variables hold the arrays.")
    flat = nodes.checked_walk(node, graph)
    if variables:
        return cast(A, _copy(flat, arrays))
    entries = enumerate(flat.layout.entries)
    kept = {index: flat.objects[index] for index, entry in entries if entry.kind in kinds.VARIABLES}
    return cast(A, flat.layout.value(flat.layout.roots[0], rebuild_around(flat, kept)))


@public
def get_abstract_model(
    init_fn: Callable[[], A], mesh: Any, *, graph: bool | None = None
) -> tuple[GraphDef[A], AnyState]:
    """Find a model's structure, shapes and shardings without allocating it.

    Args:
        init_fn: A function without arguments that creates the model.
        mesh: The `jax.sharding.Mesh` whose axes the Variables' annotations name.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        The `GraphDef`, and a `State` with a `jax.ShapeDtypeStruct` for each array. Each has the
        sharding that its annotation asks for, or is replicated. The state is a target for an Orbax
        restore.

    Modes:
        The graph modes list a shared Variable once, under its first path in sorted order. Tree mode
        raises an `AliasError` for a shared object or a cycle.

    Example:
        >>> mesh = jax.sharding.Mesh(jax.devices()[:1], ("model",))
        >>> def create():
        ...     return {"w": nnx.Param(jnp.ones((4, 8)), sharding=(None, "model"))}
        >>> graphdef, abstract = compat.get_abstract_model(create, mesh)
        >>> [(leaf.shape, tuple(leaf.sharding.spec)) for leaf in jax.tree.leaves(abstract)]
        [((4, 8), (None, 'model'))]
    """

    def on_mesh(leaf: object) -> object:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.Mesh):
            return leaf
        spec = getattr(leaf.sharding, "spec", jax.sharding.PartitionSpec())
        sharding = jax.sharding.NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    with jax_adapter.use_mesh(mesh):
        definition, abstract = split(eval_shape(init_fn, graph=graph), graph=graph)
    return definition, jax.tree.map(on_mesh, abstract)
