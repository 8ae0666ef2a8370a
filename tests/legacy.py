"""The Python that has Flax 0.10, for the tests that cross releases.

On a later Flax, COMPAT_TEST_LEGACY_PYTHON names one that also has this package, and
COMPAT_TEST_OLDEST_PYTHON one with the oldest releases. If that is missing, the tests are skipped,
or fail if the variable CI is set.
"""

import inspect
import os
import shutil
import sys

import jax
import pytest

from compat_engine.adapters import flax as flax_adapter


def require_flax_transforms():
    is_old = not flax_adapter.STATE_HOLDS_VARIABLES
    if is_old and "abstracted_axes" not in inspect.signature(jax.jit).parameters:
        pytest.skip("the transforms of Flax 0.10, which give the reference, need an older JAX")


def legacy_python(variable="COMPAT_TEST_LEGACY_PYTHON"):
    if python := os.environ.get(variable):
        if shutil.which(python):
            return python
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{variable} names {python}, which does not exist")
    if flax_adapter.STATE_HOLDS_VARIABLES:
        pytest.skip(f"needs Flax 0.10, here or in {variable}")
    require_flax_transforms()
    return sys.executable
