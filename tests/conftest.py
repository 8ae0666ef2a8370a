import contextlib
import gc
import hashlib
import os
import random
import subprocess
from collections import defaultdict
from pathlib import Path

# Four host devices for the sharding tests. Unoptimised programs compile much faster.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")

import jax
import pytest

pytest.register_assert_rewrite("support")

from support import MODES, using  # noqa: E402

from compat._core.call.transformed import Transformed  # noqa: E402

ROOT = Path(__file__).parents[1]
SAMPLE = "COMPAT_TEST_SAMPLE"


def revision() -> str:
    """The commit or, where git cannot tell it, a digest of the tests."""
    if (ROOT / ".git").exists():  # else git would answer for a repository further up
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)[:8]
    sources = b"".join(file.read_bytes() for file in sorted(ROOT.glob("tests/**/*.py")))
    return hashlib.sha256(sources).hexdigest()[:8]


def pytest_configure() -> None:
    """`@commit` in the seed is replaced before xdist starts its workers, which inherit it."""
    if "@commit" in (seed := os.environ.get(SAMPLE, "")):
        os.environ[SAMPLE] = seed.replace("@commit", f"@{revision()}")


def pytest_terminal_summary(terminalreporter) -> None:
    if seed := os.environ.get(SAMPLE):
        terminalreporter.write_line(f"A sample of the cases ran. To repeat it: {SAMPLE}={seed}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """With `COMPAT_TEST_SAMPLE=SEED`, each test runs a quarter of its cases, and at least one."""
    if not (seed := os.environ.get(SAMPLE)):
        return
    cases, dropped = defaultdict(list), set()
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for name, each in cases.items():
        dropped.update(random.Random(seed + name).sample(each, len(each) * 3 // 4))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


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


@pytest.fixture(scope="session")
def _all_compilations():
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: event.endswith("backend_compile_duration") and events.append(event)
    )
    return events


@pytest.fixture
def compilations(_all_compilations):
    """One item for each program that XLA compiles."""
    _all_compilations.clear()
    return _all_compilations


@pytest.fixture(autouse=True)
def own_retrace_counts(request):
    """Tests share a file's jitted functions. Which of them ran before must not cause a warning."""
    for value in vars(request.module).values():
        if issubclass(type(value), Transformed):
            value._callee.history._causes.clear()
