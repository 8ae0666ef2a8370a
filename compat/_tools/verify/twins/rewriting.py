"""Make a jaxpr fit for a twin: it calls no host, it ends, and it is nudged where it rounds most."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax.extend.core
from jax.interpreters import mlir

from compat._tools.verify.recording import precision
from compat._tools.verify.twins import loops, nudging
from compat_engine.adapters import inner_jaxprs, jax_programs

_core: Any = jax.extend.core
_KERNEL = "pallas_call"
"""Its own compiler knows no primitive of ours."""

_stand_in_p = _core.Primitive("twin_operation")
"""An equation that is lowered as some function, which is traced only then, in the right mesh."""
_stand_in_p.multiple_results = True
_stand_in_p.def_abstract_eval(lambda *_, function, avals: avals)
mlir.register_lowering(
    _stand_in_p, mlir.lower_fun(lambda *operands, function, avals: function(*operands))
)


class NeedsHost(Exception):
    """The program computes with what a callback returns."""


def is_coarse(equations: Iterable[Any], device_kinds: Collection[str]) -> bool:
    """Whether twins with another `strength` need a jaxpr of their own."""
    return any(_coarseness(equation, device_kinds) for equation in equations)


def _coarseness(equation: Any, device_kinds: Collection[str]) -> float:
    if equation.primitive.name != "reduce_sum":
        return precision.of_operands(equation, device_kinds)
    dtype = equation.outvars[0].aval.dtype
    return precision.of_dtype(dtype) if dtype.itemsize < 4 else 0.0


def _stand_in(equation: Any, coarse: nudging.Inner) -> Callable[..., list[Any]] | None:
    name = equation.primitive.name
    operation = functools.partial(equation.primitive.bind, **equation.params)
    if name == "while" and loops.ends_by_floats(equation):
        return functools.partial(loops.bounded_while, equation.params)
    if name == "reduce_sum" and (fine := precision.of_dtype(equation.outvars[0].aval.dtype)):
        nudge = coarse if coarse.size else nudging.Inner(fine)
        return functools.partial(nudging.nudged_sum, operation, nudge)
    return functools.partial(nudging.on_nudged_operands, operation, coarse) if coarse.size else None


def for_twins(outermost: Any, device_kinds: Collection[str], strength: int | None) -> Any:
    """`strength` is that of the nudges in coarse operations. None serves both near twins."""
    seeds = itertools.count()

    def of_jaxpr(jaxpr: Any) -> object:
        kept, needed = [], set(map(id, jaxpr.outvars))
        for equation in reversed(jaxpr.eqns):
            if any(inner_jaxprs.of_equation(equation)) and equation.primitive.name != _KERNEL:
                params = {name: of_param(value) for name, value in equation.params.items()}
                if "check_rep" in params:  # An older `shard_map` has no rule for our primitive.
                    params["check_rep"] = False
                equation = equation.replace(params=params)
            elif jax_programs.acts_on_host(equation):
                if not needed.isdisjoint(map(id, equation.outvars)):
                    raise NeedsHost
                continue
            size = _coarseness(equation, device_kinds)
            coarse = (
                nudging.Inner(strength * size, next(seeds)) if strength else nudging.Inner(size)
            )
            if function := _stand_in(equation, coarse):
                params = {"function": function, "avals": tuple(v.aval for v in equation.outvars)}
                equation = equation.replace(primitive=_stand_in_p, params=params)
            kept.append(equation)
            needed.update(map(id, equation.invars))
        return jaxpr.replace(eqns=kept[::-1])

    of_param = inner_jaxprs.replacing(of_jaxpr)
    return of_param(outermost)
