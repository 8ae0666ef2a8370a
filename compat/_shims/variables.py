"""What Variables and the leaves of a `State` could do on Flax 0.10, on every Flax."""

import inspect
from typing import Any, cast

from compat._core.call.public import user_facing
from compat._graph.splitting import clone
from compat._shims import stepping
from compat_engine.adapters import flax as flax_adapter
from compat_engine.adapters.flax import Variable
from compat_engine.errors import ArgumentError


@user_facing
def set_metadata(variable: object, /, **metadata: object) -> None:
    """Add metadata to a Variable or change it, on every Flax. The rest of it stays.

    Args:
        variable: A Variable, or a leaf of a `State`.
        **metadata: The entries, which are then read as attributes. `sharding` is the annotation,
            under whichever name this Flax keeps it.

    Modes:
        Inside a transform, only legacy mode lets an argument's metadata change.

    Example:
        >>> width = nnx.Param(1.0, unit="m")
        >>> compat.set_metadata(width, domain="positive")
        >>> width.domain, width.unit
        ('positive', 'm')
    """
    if not flax_adapter.is_state_leaf(variable):
        raise ArgumentError(f"`set_metadata` takes a Variable, not a {type(variable).__name__}.")
    for name, value in metadata.items():
        key = flax_adapter.constructors_sharding_key() if name == "sharding" else name
        flax_adapter.assign_metadata(variable, key, value)


@user_facing
def old_sharding(value: Any, /) -> Any:
    """What `value.sharding` gave up to Flax 0.11.1, on every Flax.

    Args:
        value: A Variable, a leaf of a `State`, or any other object that has a `sharding`.

    Returns:
        The annotation of a Variable that has one, and else `value.sharding`.

    Modes:
        Nothing differs.

    Example:
        >>> compat.old_sharding(nnx.Param(jnp.ones(4), sharding=("data",), eager_sharding=False))
        ('data',)
    """
    items = value.get_metadata() if flax_adapter.is_state_leaf(value) else {}
    key = next((key for key in flax_adapter.SHARDING_KEYS if key in items), None)
    return items[key] if key else value.sharding


@user_facing
def state_leaf(type: object, value: object, **metadata: object) -> Any:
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
def pure(tree: object, /) -> Any:
    """The tree with the bare value in place of each Variable, as `Optimizer` shows it to Optax.

    Args:
        tree: A `State`, or any pytree of them. What is no Variable stays.

    Returns:
        A tree of the same structure.

    Modes:
        Nothing differs.

    Example:
        >>> weights = compat.state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
        >>> compat.pure(jax.tree.map(lambda weight: weight.ndim > 1, weights))["bias"]
        False
    """
    return stepping.pure(tree)


@user_facing
def to_variable(leaf: object, /) -> Any:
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
