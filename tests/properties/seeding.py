"""COMPAT_TEST_EXAMPLES sets how many random programs a test runs."""

import os

from hypothesis import HealthCheck, settings

seeded = settings(
    max_examples=int(os.environ.get("COMPAT_TEST_EXAMPLES", "40")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
