"""`with_jax_containers`: lists and dicts as JAX's and Flax's transforms pass them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from compat._core.call.by_value import ByValue
from compat._core.call.lifting import TransformedModule
from compat._core.call.public import user_facing
from compat_engine.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])


@user_facing
def with_jax_containers(f: F, /) -> F:
    """Pass lists, dicts and other pytrees in and out as JAX does, even if they hold modules.

    The function gets copies, so a write to one does not reach the caller. Each dict among the
    arguments and in the result has its keys sorted. Modules and Variables are not copied.

    Args:
        f: A function, a callable module, a bound method or a partial, before it is transformed.

    Returns:
        A function with the same parameters. A transformed call of it costs no more.

    Modes:
        Nothing differs.

    Example:
        >>> @compat.jit
        ... @compat.with_jax_containers
        ... def step(run):
        ...     return run.pop("x") / run["scale"][...]
        >>> run = {"x": 510.0, "scale": nnx.Variable(jnp.array(255.0))}
        >>> float(step(run)), list(run)
        (2.0, ['x', 'scale'])
    """
    if not callable(f):
        raise ArgumentError(f"`with_jax_containers` takes a function, not a {type(f).__name__}.")
    return cast(
        F, f.decorated(ByValue, ByValue) if isinstance(f, TransformedModule) else ByValue(f)
    )
