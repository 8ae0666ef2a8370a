"""Make a jaxpr fit for a twin: no print or callback hears of it, and its sums are nudged."""

from typing import Any

import jax.extend.core

from compat._tools.verify.twins.nudging import nudged_sum_p
from compat_engine.adapters import jax_programs

_core: Any = jax.extend.core
_KERNEL = "pallas_call"
"""Its own compiler knows no primitive of ours."""


class NeedsHost(Exception):
    """The program computes with what such a callback returns."""


def for_twins(outermost: Any) -> Any:
    copies: dict[int, object] = {}

    def of_param(value: Any) -> object:
        if type(value) is tuple:
            return tuple(map(of_param, value))
        if isinstance(value, jax_programs.JAXPRS) and id(value) not in copies:
            is_open = isinstance(value, _core.Jaxpr)
            copies[id(value)] = of_jaxpr(value) if is_open else value.map_jaxpr(of_jaxpr)
        return copies.get(id(value), value)

    def of_jaxpr(jaxpr: Any) -> object:
        kept, needed = [], set(map(id, jaxpr.outvars))
        for equation in reversed(jaxpr.eqns):
            if equation.primitive is jax.lax.reduce_sum_p:
                equation = equation.replace(primitive=nudged_sum_p)
            elif any(jax_programs.inner_jaxprs(equation)) and equation.primitive.name != _KERNEL:
                params = {name: of_param(value) for name, value in equation.params.items()}
                if "check_rep" in params:  # An older `shard_map` has no rule for our sum.
                    params["check_rep"] = False
                equation = equation.replace(params=params)
            elif jax_programs.acts_on_host(equation):
                if not needed.isdisjoint(map(id, equation.outvars)):
                    raise NeedsHost
                continue
            kept.append(equation)
            needed.update(map(id, equation.invars))
        return jaxpr.replace(eqns=kept[::-1])

    return of_param(outermost)
