"""The two ways of Flax 0.10 between a Variable and a `VariableState` that later ones lack."""

import inspect
from typing import Any, cast

from compat._core.call.tracebacks import user_facing
from compat._graph.splitting import clone
from compat._shims.metadata import set_metadata
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ArgumentError

Variable = flax_adapter.Variable


@user_facing
def state_leaf(type: Any, value: object, **metadata: object) -> Any:
    """What `nnx.VariableState(type, value)` made on Flax 0.10: a leaf for a `State`.

    Args:
        type: A Variable class. Its `__init__` is not called.
        value: The value, to which no hook and no sharding is applied.
        **metadata: The Variable's metadata.

    Returns:
        A `VariableState` up to Flax 0.10, and from 0.11 a Variable.

    Modes:
        Nothing differs.

    Example:
        >>> layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> compat.update(layer, nnx.State({"bias": compat.state_leaf(nnx.Param, jnp.ones(1))}))
        >>> layer.bias[...].tolist()
        [1.0]
    """
    if not (inspect.isclass(type) and issubclass(type, Variable)):
        raise ArgumentError(f"`state_leaf` takes a Variable class, not {type!r}.")
    variable = cast(Any, type).from_metadata(value, dict(Variable(0.0).get_metadata()))
    set_metadata(variable, **metadata)
    return flax_adapter.state_leaf(variable)


@user_facing
def to_variable(leaf: Any, /) -> Any:
    """What `leaf.to_variable()` gave on Flax 0.10: a new Variable for a leaf of a `State`.

    Args:
        leaf: A `VariableState` or a Variable.

    Returns:
        A Variable of the same class, value and metadata, which shares no writes with `leaf`.

    Modes:
        Nothing differs.

    Example:
        >>> bias = compat.to_variable(compat.state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))["bias"])
        >>> type(bias).__name__
        'Param'
    """
    if not flax_adapter.is_state_leaf(leaf):
        raise ArgumentError(f"`to_variable` takes a leaf of a State, not a {type(leaf).__name__}.")
    return clone(leaf) if isinstance(leaf, Variable) else flax_adapter.to_variable(leaf)
