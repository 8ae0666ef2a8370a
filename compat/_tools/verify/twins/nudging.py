"""The twin of one compiled program.

It multiplies each element of its inputs by 1 plus or minus the nudge, and divides each element of
its outputs by the same. The signs depend on the position alone. So all arithmetic sees nudged
numbers, and yet a weight that is passed on, or updated a little, comes back as exact as it was.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from compat._tools.verify.recording import precision
from compat._tools.verify.recording.reduction import positions, scrambled


def is_float(value: Any) -> bool:
    return bool(precision.of_dtype(value.dtype)) if hasattr(value, "dtype") else False


def _factors(x: Any, seed: Any, size: Any) -> Any:
    """A whole number stays, since it may be a label, a count or a mask.

    One near it stays nearly, or a weight that leaves 1 would be divided by what it was never given.
    """
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    bits = scrambled(positions(jnp, x, seed, strides))
    signs = (bits >> np.uint32(31)).astype(np.float32) * 2 - 1
    whole = jnp.round(x)
    return 1 + signs * size * jnp.fmin(4 * jnp.abs(x - whole) + (whole == 0), 1)


def _wide(x: Any) -> Any:
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def _nudged(twin: Any, base: Any, reach: Any, seed: Any, size: Any) -> Any:
    x = _wide(twin)
    further = x + reach * (x - _wide(base))
    x = jnp.where(jnp.sign(further) == jnp.sign(x), further, x)  # A variance must stay positive.
    return (x * _factors(x, seed, size)).astype(twin.dtype)


def _restored(y: Any, seed: Any, size: Any) -> Any:
    return (_wide(y) / _factors(_wide(y), seed, size)).astype(y.dtype)


def _nudged_sum(x: Any, **params: Any) -> Any:
    """Where terms cancel, as in the gradient of a bias before a norm, no input moves the sum.

    Another order of additions does. The signs come from the terms, and so differ between twins. A
    sum in 16 bits is made in 32, which shows what the true run has lost in it.
    """

    def nudged(terms: Any, size: float) -> Any:
        seeds = jax.lax.bitcast_convert_type(terms.real.astype(np.float32), np.uint32)
        return terms * _factors(terms, seeds, size)

    if not is_float(x):
        return jax.lax.reduce_sum_p.bind(x, **params)
    size = precision.of_dtype(x.dtype)
    total = jax.lax.reduce_sum_p.bind(nudged(_wide(x), precision.LEAD * size), **params)
    return nudged(total, size).astype(x.dtype)


nudged_sum_p = Primitive("nudged_sum")
nudged_sum_p.def_effectful_abstract_eval(jax.lax.reduce_sum_p.abstract_eval)
mlir.register_lowering(nudged_sum_p, mlir.lower_fun(_nudged_sum, multiple_results=False))


def twin_of(closed: Any, nudge: float) -> Callable[..., list[Any]]:
    """It takes `settings`, and two lists of the jaxpr's constants and arguments.

    `settings` holds a seed, a factor for the nudge, a reach, and a spread for each input. An input
    is that of the first list, taken `reach` times their distance further from that of the second.
    """
    jaxpr, count = closed.jaxpr, len(closed.consts)

    def run(settings: Any, twins: list[Any], bases: list[Any]) -> list[Any]:
        seed, strength, reach = scrambled(settings[0].astype(np.uint32)), settings[1], settings[2]
        size = strength * nudge
        inputs = [
            _nudged(twin, base, reach, seed, size + jnp.sign(size) * settings[at])
            if is_float(twin)
            else twin
            for at, (twin, base) in enumerate(zip(twins, bases, strict=True), 3)
        ]
        outputs = jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])
        return [_restored(jnp.asarray(y), seed, size) if is_float(y) else y for y in outputs]

    return run
