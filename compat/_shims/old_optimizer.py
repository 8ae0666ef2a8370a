"""The `Optimizer` of Flax 0.10, which holds its model, on every Flax."""

import warnings
from typing import Any, Generic

import jax
from typing_extensions import TypeVar

from compat._core.call.history import levels_to_user
from compat._core.call.public import user_facing
from compat._core.modes.choice import Flags
from compat._graph import nodes
from compat._graph.splitting import state
from compat._shims.stepping import (
    map_leaves,
    nothing_to_train,
    refs_read,
    set_first_state,
    take_step,
    updates_of,
)
from compat_engine.adapters import flax as flax_adapter

Model = TypeVar("Model", default=Any)
_SOURCE_TYPE = "source_type"
"""The metadata in which Flax 0.10 keeps the class of the parameter that some state belongs to."""


def _stored(leaf: Any) -> object:
    """The optimizer's Variable for a leaf of Optax's state."""
    if not flax_adapter.is_state_leaf(leaf):
        return flax_adapter.OptArray(leaf)
    items = {**leaf.get_metadata(), _SOURCE_TYPE: flax_adapter.leaf_class(leaf)}
    return flax_adapter.OptVariable.from_metadata(nodes.plain_value(leaf), items)


def _shown(variable: object) -> object:
    """The inverse of `_stored`. Optax maps over it with the parameters, so the nodes must match."""
    value = nodes.plain_value(variable)
    if not isinstance(variable, flax_adapter.OptVariable):
        return value
    items = dict(variable.get_metadata())
    return flax_adapter.state_leaf(items.pop(_SOURCE_TYPE).from_metadata(value, items))


def _is_module(value: object) -> bool:
    return isinstance(value, flax_adapter.Node)


class OldOptimizer(flax_adapter.Optimizer, Generic[Model]):  # type: ignore[misc]
    """An Optax optimizer together with its model. `update(grads)` takes a step.

    It is an `nnx.Optimizer` with the interface and the state paths of Flax 0.10, on every Flax, and
    can be subclassed. `compat migrate` writes it. In new code, use `compat.Optimizer`.

    Args:
        model: A module, or a container of modules and Variables.
        tx: The Optax transformation. It sees trees like `nnx.state(model, wrt)`, in which each
            array is inside its Variable, so a key path ends in `.value`.
        wrt: A filter for the Variables to train.

    Attributes:
        model: The model itself, which is part of the optimizer's state.
        step: A Variable with the number of updates so far.
        opt_state: The state of `tx`, in Variables that have their parameter's metadata.

    Modes:
        Its own methods do the same in every mode. A call that gets both the optimizer and its model
        reaches the model twice, so tree mode raises an `AliasError`. There, pass just the former.

    Example:
        >>> import optax
        >>> @compat.jit
        ... def train(optimizer, x):
        ...     grads = compat.grad(lambda model: model(x).sum(), wrt=nnx.Param)(optimizer.model)
        ...     optimizer.update(grads)
        >>> optimizer = compat.OldOptimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), optax.sgd(0.5))
        >>> train(optimizer, jnp.ones(2))
        >>> list(compat.state(optimizer)), optimizer.model.bias[...].tolist()
        (['model', 'step'], [-0.5])
    """

    def __class_getitem__(cls, model_type: object) -> type:
        return cls  # an alias would leave `__orig_class__` among the attributes

    @user_facing
    def __init__(self, model: Model, tx: Any, wrt: Any = flax_adapter.nnx.Param) -> None:
        params = state(model, wrt, graph=True, copy=True)
        if not params:  # no error, since such a program runs on Flax 0.10
            warnings.warn(nothing_to_train(model, wrt), stacklevel=levels_to_user())
        with Flags(True).mode().backend.flax_switches():
            initial = tx.init(refs_read(params))
        self.model, self.tx, self.wrt = model, tx, wrt
        set_first_state(self, params, map_leaves(_stored, initial))

    def __setattr__(self, name: str, value: Any) -> None:
        # On Flax 0.10 any attribute may hold state, and subclasses count on that.
        holds_state = flax_adapter.holds_state(value)
        super().__setattr__(name, flax_adapter.as_data(value) if holds_state else value)

    @user_facing
    def update(self, grads: Any, **kwargs: Any) -> None:
        """Take one step: change the model's Variables and the optimizer's state in place.

        Args:
            grads: A `State` with a gradient for just the Variables that `wrt` matches, or a module
                of gradients.
            **kwargs: Passed to `tx.update` as they are.

        Modes:
            Nothing differs.

        Example:
            >>> import optax
            >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
            >>> optimizer = compat.OldOptimizer(model, optax.sgd(0.5))
            >>> optimizer.update(compat.grad(lambda model: model(jnp.ones(2)).sum())(model))
            >>> model.bias[...].tolist()
            [-0.5]
        """
        params = state(self.model, self.wrt, graph=True, copy=True)
        if any(map(_is_module, jax.tree.leaves(grads, is_leaf=_is_module))):
            grads = state(grads, self.wrt, graph=True, copy=True)
        params = jax.tree.map(nodes.plain_value, params)
        with Flags(True).mode().backend.flax_switches():
            before = map_leaves(_shown, self.opt_state)
            updates, opt_state = updates_of(self, grads, before, params, **kwargs)
        take_step(self, self.model, params, updates, opt_state)
