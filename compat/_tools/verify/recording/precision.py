"""How coarsely types and operations round."""

import functools
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general")
_BFLOAT16, _TF32, _THREE_PASSES = 2.0**-8, 2.0**-11, 2.0**-16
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


def float_types(equation: Any) -> set[Any]:
    avals = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return {aval.dtype for aval in avals if hasattr(aval, "dtype") and of_dtype(aval.dtype)}


def of_operands(equation: Any, device_kinds: Collection[str]) -> float:
    """For an operation that rounds its operands to less than their type holds. Otherwise zero."""
    name, params = equation.primitive.name, equation.params
    if name == "convert_element_type":
        old, new = of_dtype(equation.invars[0].aval.dtype), of_dtype(params["new_dtype"])
        return new if 0 < old < new else 0.0
    if name == "reduce_precision":
        return float(2.0 ** -(params["mantissa_bits"] + 1))
    if name not in _PRODUCTS or equation.invars[0].aval.dtype != jnp.float32:
        return 0.0
    platforms = {"tpu" if "TPU" in kind else "gpu" for kind in device_kinds if kind != "cpu"}
    given, found = params["precision"], []  # None, one for each operand, or an algorithm
    for each in given if isinstance(given, tuple) else (given,):
        setting = getattr(each, "name", "DEFAULT")
        found += [_BY_PRECISION[platform].get(setting, 0.0) for platform in platforms]
        found.append(_THREE_PASSES if setting[-2] == "X" else _BY_ALGORITHM.get(setting[:4], 0.0))
    return max(found)
