import gc
import os

# Four host devices for the sharding tests. Unoptimised programs compile much faster.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")

import pytest

pytest.register_assert_rewrite("support")

from support import MODES, using  # noqa: E402


def pytest_collection_finish():
    """Spare the collector from scanning JAX and the test cases over and over."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=MODES)
def mode(request):
    """Runs the test in each of the three modes."""
    with using(request.param):
        yield request.param


@pytest.fixture(params=["legacy", "shared"])
def graph_mode(request):
    with using(request.param):
        yield request.param


@pytest.fixture(params=["shared", "tree"])
def narrow_mode(request):
    """The modes without structure updates."""
    with using(request.param):
        yield request.param
