"""`map`: a loop over the leading axis, with no carry."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from compat._core.call.boundary import Body
from compat._core.call.outcome import Output
from compat._core.call.public import public
from compat._core.call.transformed import Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.control_flow.loops import check_loop_edits
from compat._transforms._shared.decorators import refusing_other_keywords
from compat._transforms._shared.mapping.axes import Axes
from compat._transforms.scan import Loop, Scan
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ArgumentError, PrefixError
from compat_engine.prefixes.annotations import is_axis
from compat_engine.prefixes.assignment import Assignment

R = TypeVar("R")


class _BatchedLoop(Loop):
    """Slices can run side by side only if none sees what another wrote."""

    def __init__(self, body: Body, prefixes: Assignment, batch_size: int) -> None:
        super().__init__(body, prefixes, -1, {})
        self._batch_size = batch_size

    def __call__(self, *leaves: Any) -> Output:
        mapped = [self.layout.leaf_numbers[index] for index in self.mapped]
        xs = [leaves[at] for at in mapped]
        has_slices = xs and all(np.ndim(x) and len(x) for x in xs)
        if not has_slices or any(jax_adapter.is_ref(leaf) for leaf in leaves):
            return super().__call__(*leaves)

        def step(slices: list[object]) -> Output:
            current = list(leaves)
            for at, value in zip(mapped, slices, strict=True):
                current[at] = value
            return self.traced(*current)

        first = jax.make_jaxpr(lambda xs: step([x[0] for x in xs]), return_shape=True)
        jaxpr, (outcome, _) = first(xs)
        if jaxpr.effects or not self.mapped.keys() >= set(outcome.changes.writes):
            return super().__call__(*leaves)
        check_loop_edits(outcome)
        size = min(self._batch_size or len(xs[0]), len(xs[0]))
        return outcome, jax.lax.map(lambda slices: step(slices)[1], xs, batch_size=size)


class Map(Scan):
    def __init__(self, function: Function, flags: Flags, batch_size: int | None) -> None:
        super().__init__(function, flags, Axes(0, 0, None), {"length": None})
        self._batch_size = batch_size

    def _run(self, call: Call) -> object:
        try:
            return super()._run(call)
        except PrefixError as error:
            hint = "`map` slices all of `xs` on axis 0. For these options, use `compat.scan`."
            error.args = (f"{error}\n{hint}",)
            raise

    def _loop(self, body: Body, prefixes: Assignment, carry: int) -> Loop:
        if self._batch_size is None:
            return super()._loop(body, prefixes, carry)
        return _BatchedLoop(body, prefixes, self._batch_size)


@public
@refusing_other_keywords
def map(
    f: Callable[[Any], R],
    xs: object,
    *,
    batch_size: int | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> R:
    """Run a function on each slice of the leading axis, and stack the results, as `jax.lax.map`.

    It takes less memory than `vmap`. Modules are sliced like arrays, and what a slice writes goes
    back to its place.

    Args:
        f: A function of one slice, or a callable module, a bound method or a partial. The modules
            that it holds are not sliced. Writes to them pass from slice to slice, as in a Python
            loop.
        xs: Arrays, stacked modules or containers of them, with the same leading size.
        batch_size: How many slices run side by side, or 0 for all. It changes speed and memory, but
            not the result: if `f` writes to state that is not sliced, as dropout does, or has
            refs or other effects, the slices still run one by one.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        The results of `f`, stacked on a new leading axis.

    Modes:
        Only legacy mode lets `f` add or replace sliced state, such as sown values. Tree mode
        refuses shared objects. See docs/modes.md, also for modules that the function captures.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> compat.map(layer, jnp.ones((10, 2)), batch_size=4).shape
        (10, 3)
    """
    if batch_size is not None and not (is_axis(batch_size) and batch_size >= 0):
        raise ArgumentError(f"`batch_size` takes an int from 0 up, or None, not {batch_size!r}.")
    return cast(R, Map(f, Flags(graph, graph_updates), batch_size).for_user()(xs))
