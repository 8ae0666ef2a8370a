"""`vjp` and `jvp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from compat._core.tracebacks import user_facing
from compat._core.transformed import Call, Transformed
from compat._transforms import tangents as forms
from compat._transforms.differentiable import Differentiable, refuse_reduce_axes, select
from tree_mode import jax_adapter
from tree_mode.errors import ArgumentError
from tree_mode.jax_adapter import to_abstract
from tree_mode.layout import PLAIN
from tree_mode.rebuild import rebuild_below


class Vjp(Transformed):
    def __init__(self, function: Any, has_aux: bool, wrt: Any, *flags: Any) -> None:
        super().__init__(function, *flags)
        self._has_aux, self._wrt = has_aux, wrt

    def _run(self, call: Call) -> Any:
        self._admit(call)
        selected, present = select(call, dict.fromkeys(call.form.positional), self._wrt)
        function = Differentiable(self._body, call, selected, self._has_aux)
        outputs, pull, aux = jax.vjp(function.flat_output, function.primals, has_aux=True)
        layout = function.output_layout
        shapes = list(map(to_abstract, outputs))

        @user_facing
        def pull_back(pull: Callable[..., Any], cotangent: Any) -> Any:
            found = forms.read_tangents(layout, layout.roots, [cotangent], add_shared=True)
            return present(pull(forms.complete(layout, layout.leaves, found, shapes))[0])

        result, vjp_function = function.finish(aux), jax.tree_util.Partial(pull_back, pull)
        return (result[0], vjp_function, result[1]) if self._has_aux else (result, vjp_function)


@user_facing
def vjp(
    f: Callable[..., Any] | None = None,
    *primals: Any,
    has_aux: bool = False,
    wrt: Any = None,
    reduce_axes: Sequence[Any] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """`(result, vjp_function)`, then `aux` if there is one. Gradients have the form of `grad`'s.

    Without primals it gives a function that takes them, so it also works as a decorator.
    """
    refuse_reduce_axes(reduce_axes)
    if f is None:
        return functools.partial(
            vjp, has_aux=has_aux, wrt=wrt, graph=graph, graph_updates=graph_updates
        )
    function = Vjp(f, has_aux, wrt, graph, graph_updates)._public()
    return function(*primals) if primals else function


class Jvp(Transformed):
    def __init__(self, function: Any, tangents: Sequence[Any], has_aux: bool, *flags: Any) -> None:
        super().__init__(function, *flags)
        self._tangents, self._has_aux = tangents, has_aux

    def _run(self, call: Call) -> Any:
        self._admit(call)
        layout, objects = call.flat.layout, call.flat.objects
        slots = [layout.roots[root] for root in call.form.positional]
        found = forms.read_tangents(layout, slots, self._tangents, add_shared=False)
        selected = [
            index
            for index in layout.leaves_below(*slots)
            if jax_adapter.is_differentiable(objects[index])
            and (index in found or layout.entries[index].context & PLAIN)
        ]
        function = Differentiable(self._body, call, selected, self._has_aux)
        given = forms.complete(layout, selected, found, function.primals)
        _, pushed, aux = jax.jvp(function.flat_output, (function.primals,), (given,), has_aux=True)
        output, result = function.output_layout, function.finish(aux)
        leaves = dict(zip(output.leaves, pushed, strict=True))
        tangent = rebuild_below(output, output.roots, leaves)[0]
        return (result[0], tangent, result[1]) if self._has_aux else (result, tangent)


@user_facing
def jvp(
    f: Callable[..., Any] | None = None,
    primals: Sequence[Any] | None = None,
    tangents: Sequence[Any] | None = None,
    *,
    has_aux: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """`(result, tangent)`, then `aux` if there is one. Also works as a decorator.

    A module's tangent is a module, or a `State` of some of its Variables: the rest are constant.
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
    return Jvp(f, tangents, has_aux, graph, graph_updates)._public()(*primals)
