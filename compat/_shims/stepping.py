"""What the two optimizers share: Flax's classes, and writing the outcome of a step."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import optax

from compat._graph import nodes
from compat._graph.writing import Writes
from compat._shims.placing import placed_like
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.objects.walk import walk


def map_leaves(function: Any, *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=flax_adapter.is_state_leaf)


def pure(tree: object) -> Any:
    return map_leaves(nodes.plain_value, tree)


def refs_read(tree: object) -> Any:
    """Optax takes no refs."""
    return jax.tree.map(lambda leaf: leaf[...] if jax_adapter.is_ref(leaf) else leaf, tree)


def set_first_state(optimizer: Any, params: object, opt_state: object) -> None:
    """If parameters are refs, plain JAX can train them, and so all state has to be refs too."""
    step = flax_adapter.OptState(jnp.zeros((), jnp.uint32))
    if any(map(jax_adapter.is_ref, jax.tree.leaves(params))):
        map_leaves(flax_adapter.store_in_ref, (step, opt_state))
    optimizer.step, optimizer.opt_state = step, flax_adapter.as_data(opt_state)


def take_step(optimizer: Any, model: object, params: Any, updates: Any, opt_state: Any) -> None:
    """Write what `tx.update` gave. If any of it cannot be written, none of it is."""
    pairs: list[tuple[Any, Any]] = []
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
