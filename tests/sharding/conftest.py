import jax
import numpy as np
import pytest
from jax.sharding import Mesh


@pytest.fixture
def mesh():
    """Two by two devices, with automatic axes."""
    return Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))


@pytest.fixture
def explicit_mesh():
    if not hasattr(jax.sharding, "AxisType") or not hasattr(jax, "shard_map"):
        pytest.skip("this JAX has no explicit mesh axes")
    return jax.make_mesh(
        (2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Explicit,) * 2
    )
