"""`cached_partial`: a transformed function with its first arguments."""

from collections.abc import Callable
from typing import TypeVar

from compat._core.call.lifting import Bound
from compat._core.call.public import public
from compat._core.call.transformed import Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._core.modes.switches import set_graph_mode, set_graph_updates
from compat._transforms._shared.compiling.partials import bind, check_bound_arguments

R = TypeVar("R")


def _in_mode(function: Function, flags: Flags) -> Function:
    if flags.graph is None and flags.graph_updates is None:
        return function
    if isinstance(function, Bound):
        return Bound(_in_mode(function.func, flags), *function.args, **function.keywords)
    if isinstance(function, Transformed):
        return function.with_default_flags(flags)
    # The transform is somewhere inside, and only the context reaches it.
    if flags.graph is not None:
        function = set_graph_mode(flags.graph)(function)
    if flags.graph_updates is not None:
        function = set_graph_updates(flags.graph_updates)(function)
    return function


@public
def cached_partial(
    f: Callable[..., R],
    *cached_args: object,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Callable[..., R]:
    """Give a transformed function its first arguments once and for all.

    The given objects are not copied. Each call reads them as they are then, so they are never
    stale. A direct call of `f` is just as fast.

    Args:
        f: A function that is already transformed, for instance by `compat.jit`.
        *cached_args: The first positional arguments of every call.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A function of the remaining arguments.

    Modes:
        The keywords set the mode of `f`, unless it was given them itself. With `graph=False`, an
        object that is shared within `cached_args` is refused at once, not at the first call.

    Example:
        >>> rngs = nnx.Rngs(noise=0)
        >>> draw = compat.cached_partial(compat.jit(lambda rngs: rngs.noise()), rngs)
        >>> first, second = draw(), draw()
        >>> int(rngs.noise.count[...])
        2
    """
    flags = Flags(graph, graph_updates)
    check_bound_arguments(cached_args, flags)
    return bind(_in_mode(f, flags), cached_args)
