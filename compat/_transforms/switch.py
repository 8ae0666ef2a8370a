"""`switch`: one of several functions, by a traced index."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from compat._core.call.public import public
from compat._core.modes.choice import Flags
from compat._transforms._shared.control_flow.branches import run_one
from compat._transforms._shared.control_flow.operands import ControlFlow
from compat._transforms._shared.decorators import refusing_other_keywords
from compat_engine.errors import ArgumentError

R = TypeVar("R")


@public
@refusing_other_keywords
def switch(
    index: object,
    branches: Sequence[Callable[..., R]],
    *operands: object,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> R:
    """Call one of several functions, by an index that may be traced. That one's writes are kept.

    All are traced. They may write different Variables, but must return the same structure, shapes
    and types.

    Args:
        index: An integer scalar. One that is out of range chooses the first or the last branch.
        branches: The functions, at least one.
        *operands: The arguments of the branch. Pass here every module that a branch writes.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        The result of `branches[index](*operands)`.

    Modes:
        Only legacy mode lets a branch change a module's structure or return an input Variable, and
        then every branch must do the same. Tree mode refuses shared objects. See "Modes" in the
        docs, also for modules that the function captures.

    Example:
        >>> rngs = nnx.Rngs(left=0, right=1)
        >>> key = compat.switch(1, [lambda rngs: rngs.left(), lambda rngs: rngs.right()], rngs)
        >>> int(rngs.left.count[...]), int(rngs.right.count[...])
        (0, 1)
    """
    if not (functions := tuple(branches)):
        raise ArgumentError("`switch` needs at least one branch.")
    flow = ControlFlow(functions, operands, Flags(graph, graph_updates).mode())
    last = len(functions) - 1
    result: R = run_one(flow, "switch", jax.lax.switch, index, lambda i: min(max(int(i), 0), last))
    return result
