"""Nudge the numbers of one compiled program.

A twin multiplies each element of its inputs by 1 plus or minus the nudge, and divides each element
of its outputs by the same. The signs depend on the position alone. So all arithmetic sees nudged
numbers, and yet a weight that is passed on, or updated a little, comes back as exact as it was.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compat._tools.verify.recording import precision
from compat._tools.verify.recording.reduction import positions, scrambled

_LEAD = 4
"""A ReLU or a sign that rounding seldom tips outweighs all else, so twins must tip it first."""


class Setting(NamedTuple):
    """Of one twin. It is passed as one array, which costs less than four."""

    seed: Any
    strength: Any
    """A factor for the nudge."""
    scales: Any
    """Each input is taken to this many times its distance from the true one."""
    spreads: Any
    """For each input, an addition to the nudge."""

    def packed(self) -> Any:
        return np.array([self.seed, self.strength, *self.scales, *self.spreads], np.float32)

    @classmethod
    def unpack(cls, packed: Any) -> "Setting":
        return cls(scrambled(packed[0].astype(np.uint32)), packed[1], *packed[2:].reshape(2, -1))


def _nudge(x: Any) -> float:
    """In 16 bits, rounding tips something all the time."""
    return precision.of_dtype(x.dtype) * (_LEAD if x.dtype.itemsize >= 4 else 1)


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


@jax.jit
def _nudged(twin: Any, true: Any, setting: Setting, at: Any) -> Any:
    x, true = _wide(twin), _wide(true)
    moved = x + (setting.scales[at] - 1) * (x - true)
    sign = jnp.sign(moved)  # A variance must stay positive.
    x = jnp.where((sign == jnp.sign(x)) | (sign == jnp.sign(true)), moved, x)
    size = setting.strength * _nudge(twin) + jnp.sign(setting.strength) * setting.spreads[at]
    return (x * _factors(x, setting.seed, size)).astype(twin.dtype)


@jax.jit
def _restored(y: Any, setting: Setting) -> Any:
    factors = _factors(_wide(y), setting.seed, setting.strength * _nudge(y))
    return (_wide(y) / factors).astype(y.dtype)


class Inner(NamedTuple):
    """The nudge of one equation. It is compiled in, since no setting reaches an inner jaxpr."""

    size: float
    seed: int | None = None
    """None takes the signs from the numbers, which differ by twin. One program then serves all."""

    def of(self, x: Any, factor: float = 1) -> Any:
        own = jax.lax.bitcast_convert_type(x.real.astype(np.float32), np.uint32)
        seeds = own if self.seed is None else scrambled(jnp.uint32(self.seed))
        return x * _factors(x, seeds, factor * self.size)


def nudged_sum(add_up: Callable[[Any], Any], nudge: Inner, x: Any) -> list[Any]:
    """Where terms cancel, as in the gradient of a bias before a norm, no input moves the sum.

    Another order of additions does. A sum in 16 bits is made in 32, which shows what the true run
    has lost in it.
    """
    return [nudge.of(add_up(nudge.of(_wide(x), _LEAD))).astype(x.dtype)]


def on_nudged_operands(operation: Callable[..., Any], nudge: Inner, *operands: Any) -> list[Any]:
    return [
        operation(*(nudge.of(_wide(x)).astype(x.dtype) if is_float(x) else x for x in operands))
    ]


def twin_of(closed: Any) -> Callable[..., list[Any]]:
    """It takes a `Setting`, twins of the jaxpr's constants and arguments, and the true ones."""
    jaxpr, count = closed.jaxpr, len(closed.consts)

    def run(packed: Any, twins: list[Any], trues: list[Any]) -> list[Any]:
        setting = Setting.unpack(packed)
        # XLA compiles equal kernels once, and a constant in them would make each another.
        places = jax.lax.optimization_barrier(list(np.arange(len(twins), dtype=np.uint32)))
        inputs = [
            _nudged(x, true, setting, at) if is_float(x) else x
            for x, true, at in zip(twins, trues, places, strict=True)
        ]
        outputs = jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])
        return [_restored(y, setting) if is_float(y) else y for y in outputs]

    return run
