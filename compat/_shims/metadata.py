"""What `variable.name = value` and `variable.sharding` did on Flax 0.10."""

from typing import Any

from compat._core.call.tracebacks import user_facing
from compat_engine.adapters import flax as flax_adapter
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
