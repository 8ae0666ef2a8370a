"""The versions and the settings under which a call runs."""

import functools
import platform

import flax
import jax
import numpy as np
import optax

import compat
from compat._tools.verify.recording.events import Environment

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


def current() -> Environment:
    return _fixed() | {name: str(getattr(jax.config, name)) for name in _SETTINGS}
