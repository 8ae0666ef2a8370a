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


def _of_equation(equation: Any, platforms: set[str]) -> float:
    avals = (atom.aval for atom in (*equation.invars, *equation.outvars))
    dtypes = {aval.dtype for aval in avals if hasattr(aval, "dtype")}
    found, name = [0.0, *map(of_dtype, dtypes)], equation.primitive.name
    if name == "reduce_precision":
        found.append(2.0 ** -(equation.params["mantissa_bits"] + 1))
    elif name in _PRODUCTS and jnp.dtype("float32") in dtypes:
        found += _of_product(equation.params["precision"], platforms)
    return max(found)


def _of_product(precision: Any, platforms: set[str]) -> list[float]:
    """`precision` is None, one for each operand, or an algorithm."""
    if hasattr(precision, "accumulation_type"):
        name = getattr(precision, "name", "")
        if name.endswith(("X3", "X6", "X9")):
            return [_THREE_PASSES]
        return [
            _TF32 if name.startswith(("TF32", "F16")) else _BFLOAT16 * ("F32_F32_F" not in name)
        ]
    names = [each.name for each in precision] if isinstance(precision, tuple) else ["DEFAULT"]
    return [_BY_PRECISION[platform].get(name, 0.0) for platform in platforms for name in names]
