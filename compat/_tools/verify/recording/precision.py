"""How coarsely a program rounds, which is how far its twins are nudged."""

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general")
_BFLOAT16, _TF32, _THREE_PASSES = 2.0**-8, 2.0**-11, 2.0**-16
LEAD = 4
"""A ReLU or a sign that rounding seldom tips outweighs all else, so twins must tip it first."""
_BY_PRECISION = {
    "tpu": {"DEFAULT": _BFLOAT16, "HIGH": _THREE_PASSES},
    "gpu": {"DEFAULT": _TF32, "HIGH": _TF32},
}
"""What float32 operands are rounded to, as the documentation of `jax.lax.Precision` says."""
_BY_ALGORITHM = {"BF16": _BFLOAT16, "TF32": _TF32, "F16_": _TF32}


@functools.cache
def of_dtype(dtype: Any) -> float:
    """Long sums in 32 bits or more are off by some last places. Narrower ones are made in 32."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    kind = jnp.finfo(dtype)
    return float(kind.eps) * (8 if kind.bits >= 32 else 0.5)


def of_equations(equations: Iterable[Any], device_kinds: Iterable[str]) -> float:
    """The nudge for a program. Zero if it has no floats."""
    platforms = {"tpu" if "TPU" in kind else "gpu" for kind in device_kinds if kind != "cpu"}
    coarsest = max((_of_equation(equation, platforms) for equation in equations), default=0.0)
    return coarsest * (LEAD if coarsest < _THREE_PASSES else 1)


def float_types(equation: Any) -> set[Any]:
    avals = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return {aval.dtype for aval in avals if hasattr(aval, "dtype") and of_dtype(aval.dtype)}


def _of_equation(equation: Any, platforms: set[str]) -> float:
    dtypes, name = float_types(equation), equation.primitive.name
    found = [0.0, *map(of_dtype, dtypes)]
    if name == "reduce_precision":
        found.append(2.0 ** -(equation.params["mantissa_bits"] + 1))
    elif name in _PRODUCTS and jnp.dtype("float32") in dtypes:
        given = equation.params["precision"]  # None, one for each operand, or an algorithm
        for each in given if isinstance(given, tuple) else (given,):
            setting = getattr(each, "name", "DEFAULT")
            found += [_BY_PRECISION[platform].get(setting, 0.0) for platform in platforms]
            is_in_passes = setting[-2] == "X"
            found.append(_THREE_PASSES if is_in_passes else _BY_ALGORITHM.get(setting[:4], 0.0))
    return max(found)
