"""`grad`: the gradient of a function of modules."""

from collections.abc import Hashable, Sequence

from typing_extensions import Unpack

from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import (
    AnyResult,
    transform,
)
from compat._transforms._shared.derivatives.gradient import Grad, GradOptions
from compat_engine.prefixes.rules import Filter


@transform(AnyResult)
def grad(
    f: Function,
    *,
    argnums: object = 0,
    wrt: Filter = None,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Hashable] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Unpack[GradOptions],
) -> Function:
    """Differentiate a function of modules and arrays. Its writes reach the caller's objects.

    Use it as `grad(f, ...)` or as a decorator.

    Args:
        f: A function, a callable module, a bound method or a partial. It returns a scalar. The
            modules that it holds are not differentiated.
        argnums: The position of the argument to differentiate, or a tuple of positions. In legacy
            mode a `DiffState` in place of a position gives that argument its own filter.
        wrt: A filter, such as `nnx.Param`, for the Variables to differentiate. It cannot be
            combined with a `DiffState`.
        has_aux: Whether `f` returns `(value, aux)`, of which `aux` is not differentiated.
        holomorphic: Whether to treat `f` as holomorphic. Its inputs and value must be complex.
        allow_int: Whether integers may be among the inputs. Their gradients have type `float0`.
        reduce_axes: Must be empty, since JAX no longer supports it.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.grad`, such as `with_logs`.

    Returns:
        A function with the arguments of `f` that gives `grads`, or `(grads, aux)` with `has_aux`.
        If `argnums` is a tuple, so is `grads`. A shared Variable gets the sum of its gradients.

    Modes:
        With `wrt`, a module's gradient is a `State` of the matching Variables in every mode.
        Without it, legacy mode gives a `State` of the `Param`s. The other modes differentiate the
        whole module, and give a module. Only legacy mode lets `f` change a module's structure or
        return an input Variable. Tree mode refuses shared objects. See docs/modes.md, also
        for modules that the function captures.

    Example:
        >>> def loss(layer, x):
        ...     return layer(x).sum()
        >>> layer = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> grads = compat.grad(loss, wrt=nnx.Param)(layer, jnp.array([3.0, 4.0]))
        >>> list(grads), [leaf.tolist() for leaf in jax.tree.leaves(grads)]
        (['bias', 'kernel'], [[1.0], [[3.0], [4.0]]])
    """
    return Grad(
        f,
        Flags(graph, graph_updates),
        argnums=argnums,
        wrt=wrt,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int,
        reduce_axes=reduce_axes,
        options=options,
    ).for_user()
