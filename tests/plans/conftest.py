import gc

import pytest

from compat._graph import planned_flatten
from compat_engine.plan import native, shared
from compat_engine.plan.planner import Planner
from compat_engine.plan.recent import Recent


@pytest.fixture
def no_plans(monkeypatch):
    """None are left from other tests, and the collector takes none unless it is called."""
    for module in (planned_flatten, shared):
        monkeypatch.setattr(module, "_recent", Recent())
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["IN_PYTHON", "IN_C"] if native.IS_IN_USE else ["IN_PYTHON"])
def halves(request, monkeypatch):
    """Runs the test with plans in Python, and with plans for the C extension."""
    monkeypatch.setattr(Planner, "halves", getattr(Planner, request.param))
