"""From objects to Flax's `GraphDef` and `State`, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from compat._core.tracebacks import user_facing
from compat._graph import nodes
from compat._transforms.abstract import eval_shape
from tree_mode import flax_adapter, flax_api, jax_adapter, kinds
from tree_mode.errors import ArgumentError, StructureError
from tree_mode.layout import Flat, listing
from tree_mode.rebuild import rebuild, rebuild_around, roots_of

A = TypeVar("A")


def _copy(flat: Flat, arrays: bool = False) -> Any:
    """New modules and Variables. A ref is written in place, so it is always made anew."""
    refs: dict[int, Any] = {}

    def copy_leaf(leaf: Any) -> Any:
        if jax_adapter.is_ref(leaf):
            if id(leaf) not in refs:
                refs[id(leaf)] = jax_adapter.new_ref(leaf[...])
            return refs[id(leaf)]
        if arrays and isinstance(leaf, (jax.Array, np.ndarray)):
            return leaf.copy() if isinstance(leaf, np.ndarray) else jnp.copy(leaf)
        return leaf

    return roots_of(rebuild(flat.layout, list(map(copy_leaf, flat.leaves))))[0]


def _checked(node: Any, graph: bool | None, copy: bool) -> Any:
    if copy:
        return _copy(nodes.checked_walk(node, graph))
    nodes.check_aliases(node, graph)
    return node


def _partition(pairs: flax_api.Pairs, filters: Sequence[Any]) -> list[flax_api.Pairs]:
    """The pairs of each filter, and last those that no filter matches."""
    if not filters:
        return [pairs, []]
    position = nodes.first_match(filters)
    groups: list[Any] = [[] for _ in range(len(filters) + 1)]
    for pair in pairs:
        groups[position(*pair)].append(pair)
    return groups


@user_facing
def flatten(
    node: Any,
    /,
    *,
    with_paths: bool = True,
    ref_index: Any = None,
    ref_outer_index: Any = None,
    graph: bool | None = None,
) -> tuple[Any, Any]:
    """The `GraphDef` and the `(path, leaf)` pairs, or without paths a list of the values."""
    nodes.check_aliases(node, graph)
    maps = {"ref_index": ref_index, "ref_outer_index": ref_outer_index}
    definition, pairs = flax_api.flatten(node, **{k: v for k, v in maps.items() if v is not None})
    if with_paths:
        return definition, pairs
    is_leaf, value = flax_adapter.is_state_leaf, flax_adapter.leaf_value
    return definition, [value(leaf) if is_leaf(leaf) else leaf for _, leaf in pairs]


@user_facing
def graphdef(node: Any, /, *, graph: bool | None = None) -> Any:
    """Everything about the node except its state."""
    nodes.check_aliases(node, graph)
    return flax_api.flatten(node)[0]


@user_facing
def split(
    node: Any, *filters: Any, graph: bool | None = None, copy: bool = False
) -> tuple[Any, ...]:
    """The `GraphDef`, then one `State` for each filter. The filters must cover everything.

    With `copy=True`, later writes to the node do not show in the states. No array is copied.
    """
    definition, pairs = flax_api.flatten(_checked(node, graph, copy))
    *groups, rest = _partition(pairs, filters)
    if rest:
        names = listing(nodes.path_name("node", path) for path, _ in rest)
        raise ArgumentError(
            f"Non-exhaustive filters: none of them matches{names}Add a last filter `...` for these."
        )
    return definition, *map(flax_api.nest, groups)


@user_facing
def state(node: Any, *filters: Any, graph: bool | None = None, copy: bool = False) -> Any:
    """The node's `State`, or with several filters one for each.

    With `copy=True`, later writes to the node do not show in the result. No array is copied.
    """
    _, pairs = flax_api.flatten(_checked(node, graph, copy))
    states = tuple(map(flax_api.nest, _partition(pairs, filters)[:-1]))
    return states if len(states) > 1 else states[0]


@user_facing
def merge(
    graphdef: Any,
    /,
    *states: Any,
    copy: bool = False,
    recreate_variables: bool = True,
    graph: bool | None = None,
) -> Any:
    """The objects that `split` took apart.

    With `copy=True`, writes to them do not show in the states. No array is copied.
    """
    if not flax_api.is_graphdef(graphdef):
        raise ArgumentError(f"`merge` takes a GraphDef first, not a {type(graphdef).__name__}.")
    if not states and not isinstance(graphdef, Mapping):
        raise ArgumentError("`merge` needs the states too: call `merge(graphdef, *states)`.")
    try:
        node = flax_api.merge(graphdef, states, recreate_variables)
    except ValueError as error:
        raise StructureError(
            f"The states do not fit the GraphDef: {str(error).rstrip('.')}. "
            "Pass every state that `split` returned, each once."
        ) from None
    return _checked(node, graph, copy)


@user_facing
def clone(node: A, variables: bool = True, *, arrays: bool = False, graph: bool | None = None) -> A:
    """A copy with the same sharing inside it.

    With `variables=False` it uses the node's own Variables. With `arrays=True` it has its own
    arrays too, and so outlives a donation of the node.
    """
    if arrays and not variables:
        raise ArgumentError("`arrays=True` needs `variables=True`: the Variables hold the arrays.")
    flat = nodes.checked_walk(node, graph)
    if variables:
        return cast(A, _copy(flat, arrays))
    entries = enumerate(flat.layout.entries)
    kept = {index: flat.objects[index] for index, entry in entries if entry.kind in kinds.VARIABLES}
    return cast(A, flat.layout.value(flat.layout.roots[0], rebuild_around(flat, kept)))


@user_facing
def get_abstract_model(
    init_fn: Callable[[], Any], mesh: Any, *, graph: bool | None = None
) -> tuple[Any, Any]:
    """The `GraphDef` and a `State` of shapes with shardings on `mesh`. Nothing is allocated."""

    def on_mesh(leaf: Any) -> Any:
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
