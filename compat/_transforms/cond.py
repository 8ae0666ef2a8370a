"""`cond`: one of two functions, by a traced condition."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from compat._core.call.public import public
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.control_flow.branches import run_one
from compat._transforms._shared.control_flow.operands import ControlFlow
from compat._transforms._shared.decorators import refusing_other_keywords

R = TypeVar("R")


def _select(pred: object, branches: list[Function]) -> Any:
    return jax.lax.cond(pred, *branches)


@public
@refusing_other_keywords
def cond(
    pred: object,
    true_fun: Callable[..., R],
    false_fun: Callable[..., R],
    *operands: object,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> R:
    """Call one of two functions, by a condition that may be traced. That one's writes are kept.

    Both are traced. They may write different Variables, but must return the same structure, shapes
    and types.

    Args:
        pred: A scalar that chooses the branch.
        true_fun: Called with the operands if `pred` is true.
        false_fun: Called with them otherwise.
        *operands: The arguments of the branch. Pass here every module that a branch writes.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        The result of the chosen branch.

    Modes:
        Only legacy mode lets a branch change a module's structure or return an input Variable, and
        then every branch must do the same. Tree mode refuses shared objects. See "Modes" in the
        docs, also for modules that the function captures.

    Example:
        >>> norm, x = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), jnp.full((4, 1), 6.0)
        >>> y = compat.cond(x.max() > 1, lambda norm, x: norm(x), lambda norm, x: x, norm, x)
        >>> norm.mean[...].tolist()  # the first branch ran
        [3.0]
    """
    flow = ControlFlow((true_fun, false_fun), operands, Flags(graph, graph_updates).mode())
    result: R = run_one(flow, "cond", _select, pred, lambda pred: 0 if pred else 1)
    return result
