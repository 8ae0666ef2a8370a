"""Explaining a step that fails because the model has changed since its optimizer was made."""

import itertools
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from compat._graph import flax_graphs
from compat._shims.stepping import pure
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import StructureError
from compat_engine.objects.layout import listing
from compat_engine.objects.paths import Path, path_name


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


def updates_of(optimizer: Any, grads: Any, state: Any, params: Any, /, **extra: Any) -> Any:
    """`optimizer.tx.update`, or an error that says how the model has changed."""
    try:
        updates, new_state = optimizer.tx.update(grads, state, params, **extra)
    except Exception:
        _check_state_fits(optimizer, params)
        raise
    if _shapes((updates, new_state)) != _shapes((params, state)):  # as after broadcasting
        _check_state_fits(optimizer, params)
    return updates, new_state
