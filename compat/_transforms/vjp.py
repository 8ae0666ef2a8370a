"""`vjp`: reverse-mode derivatives."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from compat._core.call.public import public, user_facing
from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.derivatives import tangents
from compat._transforms._shared.derivatives.differentiable import (
    Differentiable,
    refuse_reduce_axes,
    select,
)
from compat_engine.adapters import jax_adapter
from compat_engine.adapters.jax_adapter import to_abstract
from compat_engine.errors import UnsupportedError
from compat_engine.prefixes.rules import Filter


class Vjp(Transformed):
    def __init__(
        self,
        function: Function,
        flags: Flags,
        has_aux: bool,
        wrt: Filter,
        options: Mapping[str, object],
    ) -> None:
        super().__init__(function, flags)
        self._has_aux, self._wrt = has_aux, wrt
        self._options = jax_adapter.supported(jax.vjp, options)
        for name, value in options.items():
            if not isinstance(value, bool | None):
                raise UnsupportedError(f"`{name}` takes one bool for all the primals here.")

    def _run(self, call: Call) -> object:
        self._admit(call)
        selected, present = select(call, dict.fromkeys(call.pattern.positional), self._wrt)
        function = Differentiable(self._body, call, selected, self._has_aux)
        outputs, pull, aux = jax.vjp(
            function.flat_output, function.primals, has_aux=True, **self._options
        )
        layout = function.output_layout
        shapes = list(map(to_abstract, outputs))

        @user_facing
        def pull_back(
            pull: Callable[[object], Sequence[Sequence[object]]], cotangent: object
        ) -> object:
            found = tangents.read_tangents(layout, layout.roots, [cotangent], add_shared=True)
            return present(pull(tangents.complete(layout, layout.leaves, found, shapes))[0])

        result, vjp_function = function.finish(aux), jax.tree_util.Partial(pull_back, pull)
        return (result[0], vjp_function, result[1]) if self._has_aux else (result, vjp_function)


@public
def vjp(
    f: Callable[..., object] | None = None,
    *primals: object,
    has_aux: bool = False,
    wrt: Filter = None,
    reduce_axes: Sequence[object] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    **options: Any,
) -> Any:
    """Call a function, and get a second one that turns a cotangent of the result into gradients.

    The function's writes are kept. They happen once, during this call.

    Args:
        f: A function, a callable module, a bound method or a partial. Without it, `vjp` gives a
            decorator.
        *primals: The arguments of `f`. Without them, `vjp` gives a function that takes them.
        has_aux: Whether `f` returns `(result, aux)`, of which `aux` is not differentiated.
        wrt: A filter, such as `nnx.Param`, for the Variables to differentiate.
        reduce_axes: Must be empty, since JAX no longer supports it.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.
        **options: Passed to `jax.vjp`. Those that JAX takes for each primal must be one bool here.

    Returns:
        `(result, vjp_function)`, or `(result, vjp_function, aux)` with `has_aux`. `vjp_function`
        takes a cotangent shaped like the result, in which None means zero and a `State` may stand
        for a module. It gives a tuple with a gradient for each primal.

    Modes:
        With `wrt`, a module's gradient is a `State` of the matching Variables in every mode.
        Without it, legacy mode gives a `State` of the `Param`s. The other modes differentiate the
        whole module, and give a module. Only legacy mode lets `f` change a module's structure or
        return an input Variable. Tree mode refuses shared objects. See docs/modes.md, also
        for modules that the function captures.

    Example:
        >>> layer = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> y, pull = compat.vjp(lambda layer, x: layer(x), layer, jnp.ones(2), wrt=nnx.Param)
        >>> layer_grads, x_grad = pull(jnp.array([5.0]))
        >>> list(layer_grads), x_grad.tolist()
        (['bias', 'kernel'], [5.0, 5.0])
    """
    refuse_reduce_axes(reduce_axes)
    if f is None:
        return functools.partial(
            vjp, has_aux=has_aux, wrt=wrt, graph=graph, graph_updates=graph_updates, **options
        )
    function = Vjp(f, Flags(graph, graph_updates), has_aux, wrt, options).for_user()
    return function(*primals) if primals else function
