"""`hessian`: second derivatives."""

import jax

from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import AnyResult, transform
from compat._transforms._shared.derivatives.jacobian import Jacobian
from compat_engine.prefixes.rules import Filter


@transform(AnyResult)
def hessian(
    f: Function,
    *,
    argnums: object = 0,
    wrt: Filter = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Function:
    """Find the second derivatives of a function of modules and arrays.

    Its writes reach the caller's objects once, as in one eager call. Use it as `hessian(f, ...)` or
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
        A function with the arguments of `f` that gives `hessian`, or `(hessian, aux)` with
        `has_aux`. As in JAX, it is a gradient with another gradient in place of each array.

    Modes:
        As for `compat.grad`: with `wrt`, a module's derivative is a `State` in every mode.

    Example:
        >>> def loss(layer, x):
        ...     return (layer(x) ** 2).sum()
        >>> layer = nnx.Linear(2, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> hessian = compat.hessian(loss, wrt=nnx.Param)(layer, jnp.array([1.0, 3.0]))
        >>> [block.reshape(2, 2).tolist() for block in jax.tree.leaves(hessian)]
        [[[2.0, 6.0], [6.0, 18.0]]]
    """
    flags = Flags(graph, graph_updates)
    return Jacobian(
        f, flags, argnums, wrt, has_aux, jax.jacfwd, jax.jacrev, holomorphic=holomorphic
    ).for_user()
