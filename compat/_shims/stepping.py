"""What the two optimizers share: taking a step, on the right devices, or saying why it fails."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compat._graph import flax_graphs, nodes
from compat._graph.writing import Writes
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import StructureError
from compat_engine.objects.layout import listing
from compat_engine.objects.paths import Path, path_name
from compat_engine.objects.walk import walk


def map_leaves(function: Callable[..., object], *trees: object) -> Any:
    return jax.tree.map(function, *trees, is_leaf=flax_adapter.is_state_leaf)


def pure(tree: object) -> Any:
    return map_leaves(nodes.plain_value, tree)


def refs_read(tree: object) -> object:
    """Optax takes no refs."""
    return jax.tree.map(lambda leaf: leaf[...] if jax_adapter.is_ref(leaf) else leaf, tree)


def set_first_state(optimizer: Any, params: object, opt_state: object) -> None:
    """If parameters are refs, plain JAX can train them, and so all state has to be refs too."""
    step = flax_adapter.OptState(jnp.zeros((), jnp.uint32))
    if any(map(jax_adapter.is_ref, jax.tree.leaves(params))):
        map_leaves(flax_adapter.store_in_ref, (step, opt_state))
    optimizer.step, optimizer.opt_state = step, flax_adapter.as_data(opt_state)


def take_step(
    optimizer: Any, model: object, params: object, updates: object, opt_state: object
) -> None:
    """Write what `tx.update` gave. If any of it cannot be written, none of it is."""
    pairs: list[tuple[object, object]] = []
    map_leaves(lambda *pair: pairs.append(pair), optimizer.opt_state, opt_state)
    values = {index: nodes.plain_value(new) for index, (_, new) in enumerate(pairs)}
    variables = [variable for variable, _ in pairs]
    writes = [
        Writes(model, [optax.apply_updates(params, updates)], "model", placed_like),
        Writes(optimizer.step, [nodes.plain_value(optimizer.step) + 1], "optimizer.step"),
        Writes(variables, [values], "optimizer.opt_state", placed_like),
    ]
    for write in writes:
        write.apply()


def nothing_to_train(model: object, wrt: object) -> str:
    held = Counter(
        type(obj).__name__
        for obj in walk([model], ["model"]).objects
        if isinstance(obj, flax_adapter.Variable)
    )
    counts = ", ".join(f"{count} {name}" for name, count in sorted(held.items()))
    remedy = "Pass a `wrt` that matches some" if held else "Keep its weights in `nnx.Param`s"
    return (
        f"`wrt={getattr(wrt, '__name__', wrt)}` matches nothing, so the optimizer would train "
        f"nothing. The model holds {f'these Variables: {counts}' if held else 'no Variable'}. "
        f"{remedy}, and make the optimizer once the model is complete."
    )


def as_annotated(value: object, variable: object, unannotated: object = None) -> object:
    """The value, sharded as the Variable's annotation says. Without a mesh it stays as it is."""
    sharding = flax_adapter.partition_spec(variable)
    sharding = unannotated if sharding is None else sharding
    if isinstance(sharding, jax.sharding.PartitionSpec):
        mesh = flax_adapter.metadata(variable).get("mesh") or jax_adapter.context_mesh()
        if mesh is None or not set(jax.tree.leaves(tuple(sharding))) <= set(mesh.axis_names):
            return value
        sharding = jax.sharding.NamedSharding(mesh, sharding)
    return value if sharding is None else jax_adapter.with_sharding(value, sharding)


def placed_like(variable: Any, value: object) -> object:
    """An update has the sharding of the state that it came from, and would pass that on."""
    old = nodes.plain_value(variable)
    if (
        not isinstance(old, jax.Array)
        or not isinstance(value, jax.Array)
        or old.shape != value.shape
    ):
        return value
    if not isinstance(value, jax_adapter.Tracer):
        is_moved = (
            not isinstance(old, jax_adapter.Tracer)
            and old.committed
            and old.sharding != value.sharding
        )
        return jax.device_put(value, old.sharding) if is_moved else value
    if (sharding := jax_adapter.explicit_sharding(old)) is not None:
        is_moved = jax_adapter.explicit_sharding(value) != sharding
        return jax_adapter.with_sharding(value, sharding) if is_moved else value
    # On automatic axes a trace does not show where an array lies, so the annotation decides.
    if flax_adapter.is_variable(variable) and "optimizer_sharding" in flax_adapter.metadata(
        variable
    ):
        return as_annotated(value, variable, unannotated=jax.sharding.PartitionSpec())
    return value


def _shapes(tree: object) -> list[tuple[int, ...]]:
    return list(map(np.shape, jax.tree.leaves(tree)))


def _is_state(value: object) -> bool:
    return isinstance(value, flax_adapter.nnx.State)


def _shapes_by_parameter(tree: object) -> dict[Path, list[tuple[int, ...]]]:
    """Optax keeps what it has for each parameter in `State`s like that of the parameters."""
    found: dict[Path, list[tuple[int, ...]]] = defaultdict(list)
    for state in filter(_is_state, jax.tree.leaves(tree, is_leaf=_is_state)):
        for path, part in flax_graphs.pairs_of(pure(state)):
            found[path] += _shapes(part)
    return found


def _check_state_fits(optimizer: Any, params: object) -> None:
    """It traces `tx.init`, so it is only for a step that has already gone wrong."""
    had, has = _shapes_by_parameter(optimizer.opt_state), _shapes_by_parameter(params)
    try:
        needs = _shapes_by_parameter(jax.eval_shape(optimizer.tx.init, params))
    except Exception:  # as with labels that were written for the old model
        needs = {}
    # A mask leaves one mark without arrays for all the parameters below it.
    covers = {
        path: [path[:n] for n in range(len(path) + 1) if had.get(path[:n]) == [] or n == len(path)]
        for path in has
    }
    kept = {*needs, *itertools.chain.from_iterable(covers.values())}
    changed = {
        "is new": [path for path in has if had and had.keys().isdisjoint(covers[path])],
        "is gone": [path for path in had if path not in kept],
        "has another shape": [path for path in needs if had.get(path, needs[path]) != needs[path]],
    }
    lines = [f"`{path_name('model', p)}` {how}" for how, paths in changed.items() for p in paths]
    if lines:
        raise StructureError(
            f"The model has changed since the optimizer was made:{listing(lines)}"
            "Make a new optimizer after the change. To keep the state of the other weights, then "
            "call `compat.restore(compat.state(old), new, strict=False)`."
        )


def updates_of(
    optimizer: Any, grads: object, state: object, params: object, /, **extra: object
) -> Any:
    """`optimizer.tx.update`, or an error that says how the model has changed."""
    try:
        updates, new_state = optimizer.tx.update(grads, state, params, **extra)
    except Exception:
        _check_state_fits(optimizer, params)
        raise
    if _shapes((updates, new_state)) != _shapes((params, state)):  # as after broadcasting
        _check_state_fits(optimizer, params)
    return updates, new_state
