"""What the transforms with `argnums` share: the gradients and the Jacobians."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from typing_extensions import TypedDict

from compat._core.call.transformed import Call, Transformed
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.derivatives.differentiable import (
    Differentiable,
    argument_numbers,
    refuse_reduce_axes,
    select,
)
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ArgumentError, PrefixError
from compat_engine.objects.layout import PLAIN, Flat
from compat_engine.prefixes.rules import Filter


def check_types(flat: Flat, selected: list[int], allow_int: bool | None) -> None:
    """`allow_int` is None if the transform has no such option."""
    for index in selected:
        value = flat.objects[index]
        if not (
            jax_adapter.is_differentiable(value) or (allow_int and jax_adapter.is_array_like(value))
        ):
            is_state = not flat.layout.entries[index].context & PLAIN
            remedy = "Pass `wrt=nnx.Param`" if is_state else "Leave its argument out of `argnums`"
            other = "" if allow_int is None else ", or pass `allow_int=True`"
            raise ArgumentError(
                f"grad requires real- or complex-valued inputs, but `{flat.layout.name(index)}` is "
                f"{jax_adapter.describe(value)}. {remedy}{other}."
            ) from None


class GradOptions(TypedDict, total=False):
    with_logs: bool


class Derivative(Transformed):
    """A transform with `argnums`, `wrt` and `has_aux`."""

    def __init__(
        self, function: Function, flags: Flags, argnums: Any, wrt: Filter, has_aux: bool
    ) -> None:
        super().__init__(function, flags)
        self._prefix("argnums", argnums)
        self._is_single = not isinstance(argnums, (tuple, list, range))
        self._argnums = argument_numbers("argnums", [argnums] if self._is_single else argnums)
        if wrt is not None and any(self._argnums.values()):
            raise PrefixError("Pass either `wrt=` or a `DiffState`, not both.")
        self._wrt, self._has_aux = wrt, has_aux
        self._positions_needed = max(self._argnums, default=-1) + 1

    def _select(self, call: Call) -> tuple[list[int], Callable[[Sequence[object]], object]]:
        """The leaves to differentiate, and what gives their derivatives the form of `argnums`."""
        positional = call.pattern.positional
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
        return selected, (lambda found: present(found)[0]) if self._is_single else present


class Grad(Derivative):
    _with_value = False

    def __init__(
        self,
        function: Function,
        flags: Flags,
        *,
        argnums: object,
        wrt: Filter,
        has_aux: bool,
        holomorphic: bool,
        allow_int: bool,
        reduce_axes: Sequence[Hashable],
        options: GradOptions,
    ) -> None:
        super().__init__(function, flags, argnums, wrt, has_aux)
        refuse_reduce_axes(reduce_axes)
        self._options = jax_adapter.supported(jax.value_and_grad, options)
        self._options |= {"holomorphic": holomorphic, "allow_int": allow_int}

    def _run(self, call: Call) -> object:
        selected, present = self._select(call)
        function = Differentiable(self._body, call, selected, self._has_aux)
        try:
            differentiate = jax.value_and_grad(function, has_aux=True, **self._options)
            (value, aux), gradients = differentiate(function.primals)
        except TypeError:
            check_types(call.flat, selected, self._options["allow_int"])
            raise
        gradients, *logs = gradients if self._options.get("with_logs") else (gradients,)
        result, grads = function.finish(aux), present(gradients)
        if self._with_value:
            return ((value, result[1]) if self._has_aux else value), (
                (grads, *logs) if logs else grads
            )
        extras = [*([result[1]] if self._has_aux else []), *logs]
        return (grads, *extras) if extras else grads


class ValueAndGrad(Grad):
    _with_value = True
