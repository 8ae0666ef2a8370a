"""The versions and the settings under which a call runs."""

import functools
import platform
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import compat
from compat._tools.verify.recording import precision
from compat._tools.verify.recording.events import ARITHMETIC, Environment
from compat_engine.adapters import inner_jaxprs

_SETTINGS = (
    "jax_threefry_partitionable",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_default_matmul_precision",
)


@functools.cache
def _fixed() -> Environment:
    return {
        "python": platform.python_version(),
        **{package.__name__: package.__version__ for package in (jax, flax, optax, np, compat)},
        "devices": f"{jax.device_count()} {jax.devices()[0].device_kind}",
    }


_narrowest = [64]


def note_arithmetic(jaxpr: Any) -> None:
    equations = (each for inner in inner_jaxprs.with_outermost(jaxpr) for each in inner.eqns)
    bits = (jnp.finfo(t).bits for each in equations for t in precision.float_types(each))
    _narrowest[0] = min([*bits, *_narrowest])


def forget_arithmetic() -> None:
    _narrowest[0] = 64


def current() -> Environment:
    settings = {name: str(getattr(jax.config, name)) for name in _SETTINGS}
    return _fixed() | settings | {ARITHMETIC: str(_narrowest[0])}
