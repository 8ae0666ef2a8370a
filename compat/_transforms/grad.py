"""`grad` and `value_and_grad`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from compat._core.transformed import Call, Transformed, reshaping_transform
from compat._transforms.differentiable import (
    Differentiable,
    argument_numbers,
    refuse_reduce_axes,
    select,
)
from tree_mode import jax_adapter
from tree_mode.errors import ArgumentError, PrefixError
from tree_mode.layout import PLAIN, Flat


def _check_types(flat: Flat, selected: list[int], allow_int: bool) -> None:
    for index in selected:
        value = flat.objects[index]
        if not (
            jax_adapter.is_differentiable(value) or (allow_int and jax_adapter.is_array_like(value))
        ):
            is_state = not flat.layout.entries[index].context & PLAIN
            remedy = "Pass `wrt=nnx.Param`" if is_state else "Leave its argument out of `argnums`"
            raise ArgumentError(
                f"grad requires real- or complex-valued inputs, but `{flat.layout.name(index)}` is "
                f"{jax_adapter.describe(value)}. {remedy}, or pass `allow_int=True`."
            ) from None


class Grad(Transformed):
    """The gradient of a function, whose writes to its arguments are kept.

    With `wrt=FILTER` the gradient of a module is a `State` of the matching Variables, in every
    mode. Without it, it is a `State` of the `Param`s in legacy mode, and a module in the others.
    """

    _with_value = False

    def __init__(
        self,
        f: Callable[..., Any],
        *,
        argnums: Any = 0,
        wrt: Any = None,
        has_aux: bool = False,
        holomorphic: bool = False,
        allow_int: bool = False,
        reduce_axes: Sequence[Any] = (),
        graph: bool | None = None,
        graph_updates: bool | None = None,
    ) -> None:
        super().__init__(f, graph, graph_updates)
        refuse_reduce_axes(reduce_axes)
        self._prefix("argnums", argnums)
        self._is_single = not isinstance(argnums, (tuple, list, range))
        self._argnums = argument_numbers("argnums", [argnums] if self._is_single else argnums)
        if wrt is not None and any(self._argnums.values()):
            raise PrefixError("Pass either `wrt=` or a `DiffState`, not both.")
        self._wrt, self._has_aux = wrt, has_aux
        self._options: dict[str, Any] = {"holomorphic": holomorphic, "allow_int": allow_int}
        self._positions_needed = max(self._argnums, default=-1) + 1

    def _run(self, call: Call) -> Any:
        positional = call.form.positional
        if any(not -len(positional) <= number < len(positional) for number in self._argnums):
            raise ArgumentError(
                f"`argnums` is {list(self._argnums)}, but `{self._callee.name}` was called with "
                f"{len(positional)} positional arguments."
            )
        filters = {positional[number]: state for number, state in self._argnums.items()}
        if len(filters) < len(self._argnums):
            raise PrefixError(
                f"`argnums` is {list(self._argnums)}, which names one argument twice."
            )
        self._admit(call)
        selected, present = select(call, filters, self._wrt)
        function = Differentiable(self._body, call, selected, self._has_aux)
        try:
            differentiate = jax.value_and_grad(function, has_aux=True, **self._options)
            (value, aux), gradients = differentiate(function.primals)
        except TypeError:
            _check_types(call.flat, selected, self._options["allow_int"])
            raise
        result, found = function.finish(aux), present(gradients)
        grads = found[0] if self._is_single else found
        if self._with_value:
            return ((value, result[1]) if self._has_aux else value), grads
        return (grads, result[1]) if self._has_aux else grads


class ValueAndGrad(Grad):
    """As `grad`, but the function gives `(value, gradient)`."""

    _with_value = True


grad = reshaping_transform(Grad, "grad")
value_and_grad = reshaping_transform(ValueAndGrad, "value_and_grad")
