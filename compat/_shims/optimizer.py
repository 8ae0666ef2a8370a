"""An `Optimizer` that holds no model, and so works in tree mode on every Flax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from compat._core.modes import Flags
from compat._core.tracebacks import user_facing
from compat._graph import nodes
from compat._graph.writing import Writes
from tree_mode import flax_adapter, flax_api, jax_adapter
from tree_mode.errors import ArgumentError, StructureError
from tree_mode.paths import Path, state_paths

_MISSING: Any = object()
_STATE_CLASSES = (flax_adapter.Variable, *jax_adapter.ARRAY_CLASSES)


def _map_leaves(function: Any, *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=flax_adapter.is_state_leaf)


def _pure(tree: Any) -> Any:
    return _map_leaves(nodes.plain_value, tree)


def _as_leaf(state: Any) -> Any:
    return flax_adapter.state_leaf(state) if isinstance(state, flax_adapter.Variable) else state


def _as_optimizer_state(leaf: Any) -> Any:
    is_derived = flax_adapter.is_state_leaf(leaf)
    return flax_api.optimizer_variable(leaf) if is_derived else flax_api.OptArray(leaf)


def _gradients(grads: Any, paths: list[Path]) -> Any:
    """The gradient at each path, from a `State`, a module or containers of them."""
    opened: dict[Path, dict[Any, Any]] = {}

    def find(path: Path) -> Any:
        if not path:
            return grads
        if path[:-1] not in opened:
            kind = nodes.container_kind(holder := find(path[:-1]))
            opened[path[:-1]] = nodes.children(holder, kind) if kind else {}
        return opened[path[:-1]].get(path[-1])

    pairs = [(path, find(path)) for path in paths]
    for path, gradient in pairs:
        if gradient is None:
            raise StructureError(
                f"`grads` has no gradient for `{nodes.path_name('model', path)}`. "
                "Give `compat.grad` the same `wrt=` as the optimizer."
            )
    return _pure(flax_api.nest(pairs))


class Optimizer(flax_api.Optimizer):  # type: ignore[misc]
    """The state of the Optax transformation `tx`, for the Variables of a model that match `wrt`.

    `graph` chooses the aliasing rule, here and in `update`. None leaves it to the context.
    """

    def __class_getitem__(cls, model_type: Any) -> Any:
        return cls

    @user_facing
    def __init__(
        self, model: Any, tx: Any, *, wrt: Any = _MISSING, graph: bool | None = None
    ) -> None:
        if wrt is _MISSING:
            raise ArgumentError(
                "Missing required argument `wrt`. The usual one is `wrt=nnx.Param`."
            )
        self.graph, self.tx, self.wrt = graph, tx, wrt
        params = flax_api.nest([(path, _as_leaf(x)) for path, x in self._select(model).items()])
        with Flags(graph).mode().backend.flax_switches():
            initial = tx.init(params)
        self.step = flax_api.OptState(jnp.zeros((), jnp.uint32))
        self.opt_state = flax_api.data(_map_leaves(_as_optimizer_state, initial))

    def _select(self, model: Any) -> dict[Path, Any]:
        """The same Variables, at the same paths, as `compat.grad(wrt=...)` finds."""
        layout, objects, _ = nodes.checked_walk(model, self.graph, "model")
        position = nodes.first_match([self.wrt])
        return {
            path: objects[index]
            for index, path in state_paths(layout, layout.roots[0]).items()
            if isinstance(objects[index], _STATE_CLASSES) and position(path, objects[index]) == 0
        }

    @user_facing
    def update(self, model: Any, grads: Any = _MISSING, /, **kwargs: Any) -> Any:
        """Take one step in place, and return the updates. Keywords go to `tx.update`.

        `grads` is what `compat.grad` returns in any mode. What `wrt` leaves out is ignored.
        """
        if grads is _MISSING:
            raise ArgumentError("Missing required argument `grads`: call `update(model, grads)`.")
        selected = self._select(model)
        params = _pure(flax_api.nest(list(selected.items())))
        gradients = _gradients(grads, list(selected))
        with Flags(self.graph).mode().backend.flax_switches():
            updates, opt_state = self.tx.update(
                gradients, _pure(self.opt_state), params, **_pure(kwargs)
            )
        pairs: list[tuple[Any, Any]] = []
        _map_leaves(lambda *pair: pairs.append(pair), self.opt_state, opt_state)
        variables, values = [pair[0] for pair in pairs], dict(enumerate(pair[1] for pair in pairs))
        writes = [
            Writes(model, [optax.apply_updates(params, updates)], "model"),
            Writes(self.step, [nodes.plain_value(self.step) + 1], "optimizer.step"),
            Writes(variables, [values], "optimizer.opt_state"),
        ]
        for write in writes:
            write.apply()
        return updates
