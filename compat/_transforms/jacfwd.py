"""`jacfwd`: a Jacobian, in forward mode."""

import jax

from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import AnyResult, transform
from compat._transforms._shared.derivatives.jacobian import Jacobian
from compat_engine.prefixes.rules import Filter


@transform(AnyResult)
def jacfwd(
    f: Function,
    *,
    argnums: object = 0,
    wrt: Filter = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Find the Jacobian of a function of modules in forward mode, which suits few inputs.

    Its writes reach the caller's objects once, as in one eager call. Use it as `jacfwd(f, ...)` or
    as a decorator.

    Args:
        f: A function, a callable module, a bound method or a partial. The modules that it holds are
            not differentiated.
        argnums: The position of the argument to differentiate, or a tuple of positions. In legacy
            mode a `DiffState` in place of a position gives that argument its own filter.
        wrt: A filter, such as `nnx.Param`, for the Variables to differentiate.
        has_aux: Whether `f` returns `(result, aux)`, of which `aux` is not differentiated.
        holomorphic: Whether to treat `f` as holomorphic. Its inputs and result must be complex.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function with the arguments of `f` that gives `jacobian`, or `(jacobian, aux)` with
        `has_aux`. It is shaped like the result, with what `compat.grad` would give in place of each
        array. The axes of that array come first, and then those of the input.

    Modes:
        As for `compat.grad`: with `wrt`, a module's derivative is a `State` in every mode.

    Example:
        >>> layer = nnx.Linear(2, 3, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> compat.jacfwd(layer)(jnp.zeros(2)).tolist()
        [[1.0, 1.0], [1.0, 1.0], [1.0, 1.0]]
    """
    flags = Flags(graph, graph_updates)
    return Jacobian(f, flags, argnums, wrt, has_aux, jax.jacfwd, holomorphic=holomorphic).for_user()
