"""What `jacfwd`, `jacrev` and `hessian` share."""

from collections.abc import Callable
from typing import Any

import jax

from compat._core.call.transformed import Call
from compat._core.function import Function
from compat._core.modes.choice import Flags
from compat._transforms._shared.derivatives.differentiable import Differentiable
from compat._transforms._shared.derivatives.gradient import Derivative, check_types
from compat_engine.adapters import jax_adapter
from compat_engine.objects.rebuild import rebuild_below
from compat_engine.prefixes.rules import Filter


def _forward_outside_vmap(function: Function, has_aux: bool, **options: bool) -> Function:
    """As `jax.jacfwd`, whose `vmap` would refuse a write to a ref. It takes more memory."""

    def jacobian(primals: list[object]) -> tuple[object, object]:
        outputs, linear, aux = jax.linearize(function, primals, has_aux=True)
        replay = jax.custom_jvp(lambda _: outputs)
        replay.defjvp(lambda _, tangents: (outputs, linear(*tangents)))
        return jax.jacfwd(replay, **options)(primals), aux

    return jacobian


class Jacobian(Derivative):
    """JAX maps only the tangents, so the function runs once and its writes are not batched."""

    def __init__(
        self,
        function: Function,
        flags: Flags,
        argnums: object,
        wrt: Filter,
        has_aux: bool,
        *steps: Callable[..., Function],
        **options: bool,
    ) -> None:
        super().__init__(function, flags, argnums, wrt, has_aux)
        self._steps, self._options = steps, options

    def _run(self, call: Call) -> object:
        selected, present = self._select(call)
        check_types(call.flat, selected, self._options.get("allow_int"))
        function = Differentiable(self._body, call, selected, self._has_aux)
        has_refs = any(map(jax_adapter.is_ref, call.flat.leaves))
        differentiated: Function = function.flat_output
        for step in reversed(self._steps if selected else ()):
            step = _forward_outside_vmap if has_refs and step is jax.jacfwd else step
            differentiated = step(differentiated, has_aux=True, **self._options)
        rows, aux = differentiated(function.primals)
        rows = rows if selected else [[] for _ in rows]  # JAX refuses an empty Jacobian

        def nest(blocks: list[Any], order: int) -> object:
            return present(blocks if order == 1 else [nest(row, order - 1) for row in blocks])

        output, result = function.output_layout, function.finish(aux)
        leaves = {
            i: nest(row, len(self._steps)) for i, row in zip(output.leaves, rows, strict=True)
        }
        jacobian = rebuild_below(output, output.roots, leaves)[0]
        return (jacobian, result[1]) if self._has_aux else jacobian
