"""`jvp`: forward-mode derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from compat._core.call.public import public
from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.decorators import refusing_other_keywords
from compat._transforms._shared.derivatives.differentiable import Differentiable
from compat._transforms._shared.derivatives.tangents import (
    check_integer_tangents,
    complete,
    read_tangents,
)
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ArgumentError
from compat_engine.objects.layout import PLAIN
from compat_engine.objects.rebuild import rebuild_below


class Jvp(Transformed):
    def __init__(
        self, function: Function, flags: Flags, tangents: Sequence[object], has_aux: bool
    ) -> None:
        super().__init__(function, flags)
        self._tangents, self._has_aux = tangents, has_aux

    def _run(self, call: Call) -> object:
        self._admit(call)
        layout, objects = call.flat.layout, call.flat.objects
        slots = [layout.roots[root] for root in call.pattern.positional]
        found = read_tangents(layout, slots, self._tangents, add_shared=False)
        check_integer_tangents(layout, found, objects)
        selected = [
            index
            for index in layout.leaves_below(*slots)
            if jax_adapter.is_differentiable(objects[index])
            and (index in found or layout.entries[index].context & PLAIN)
        ]
        function = Differentiable(self._body, call, selected, self._has_aux)
        given = complete(layout, selected, found, function.primals)
        _, pushed, aux = jax.jvp(function.flat_output, (function.primals,), (given,), has_aux=True)
        output, result = function.output_layout, function.finish(aux)
        leaves = dict(zip(output.leaves, pushed, strict=True))
        tangent = rebuild_below(output, output.roots, leaves)[0]
        return (result[0], tangent, result[1]) if self._has_aux else (result, tangent)


@public
@refusing_other_keywords
def jvp(
    f: Callable[..., object] | None = None,
    primals: Sequence[object] | None = None,
    tangents: Sequence[object] | None = None,
    *,
    has_aux: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Call a function, and find how its result moves when its arguments move along the tangents.

    This is forward-mode differentiation. The function's writes are kept.

    Args:
        f: A function, a callable module, a bound method or a partial. Without it, `jvp` gives a
            decorator.
        primals: A tuple or list of the arguments of `f`. Without `primals` and `tangents`, `jvp`
            gives a function that takes the two.
        tangents: A tuple or list with a tangent for each primal. A module's is a module, or a
            `State` of some of its Variables: the others are constant. A Variable's is a Variable or
            an array. None means zero.
        has_aux: Whether `f` returns `(result, aux)`, of which `aux` is not differentiated.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        `(result, tangent)`, or `(result, tangent, aux)` with `has_aux`. `tangent` has the structure
        of the result.

    Modes:
        Tangents have the same form in every mode. Only legacy mode lets `f` change a module's
        structure or return an input Variable. Tree mode refuses shared objects. See "Modes" in the
        docs, also for modules that the function captures.

    Example:
        Hold the layer still, and move the input.

        >>> layer = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> x, direction = jnp.ones(2), jnp.array([3.0, 4.0])
        >>> y, slope = compat.jvp(lambda layer, x: layer(x), (layer, x), (None, direction))
        >>> y.tolist(), slope.tolist()
        ([2.0], [7.0])
    """
    if f is None or (primals is None and tangents is None):
        given = () if f is None else (f,)
        return functools.partial(
            jvp, *given, has_aux=has_aux, graph=graph, graph_updates=graph_updates
        )
    if (
        not isinstance(primals, (tuple, list))
        or not isinstance(tangents, (tuple, list))
        or len(primals) != len(tangents)
    ):
        raise ArgumentError("`primals` and `tangents` must be tuples or lists of the same length.")
    return Jvp(f, Flags(graph, graph_updates), tangents, has_aux).for_user()(*primals)
