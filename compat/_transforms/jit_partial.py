"""`jit_partial`: `jit` with the first arguments given."""

from collections.abc import Callable
from typing import TypeVar, cast

from typing_extensions import Unpack

from compat._core.call.parameters import Names, Numbers
from compat._core.call.public import public
from compat._core.modes.choice import Flags
from compat._transforms._shared.compiling.partials import bind, check_bound_arguments
from compat._transforms._shared.decorators import Jitted
from compat._transforms.jit import JitOptions, jit

R = TypeVar("R")


class JitPartialOptions(JitOptions, total=False):
    in_shardings: object
    out_shardings: object
    static_argnums: Numbers
    static_argnames: Names
    donate_argnums: Numbers
    donate_argnames: Names
    max_traces: int | None
    graph: bool | None
    graph_updates: bool | None


@public
def jit_partial(
    fun: Callable[..., R], *partial_args: object, **options: Unpack[JitPartialOptions]
) -> Jitted[..., R]:
    """Compile a function, and give it its first arguments once and for all.

    The given objects are not copied. Each call reads them as they are then, and writes to them.

    Args:
        fun: A function, a callable module, a bound method or a partial.
        *partial_args: The first positional arguments of every call.
        **options: Those of `compat.jit`, including `graph` and `graph_updates`. Argument numbers
            and `in_shardings` count `partial_args` too.

    Returns:
        A jitted function of the remaining arguments.

    Modes:
        As for `compat.jit`. With `graph=False`, an object that is shared within `partial_args` is
        refused at once, not at the first call.

    Example:
        >>> norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> forward = compat.jit_partial(lambda norm, x: norm(x), norm)
        >>> y = forward(jnp.full((4, 1), 6.0))
        >>> norm.mean[...].tolist()
        [3.0]
    """
    check_bound_arguments(partial_args, Flags(options.get("graph")))
    return cast("Jitted[..., R]", bind(jit(fun, **options), partial_args))
