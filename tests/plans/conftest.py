import pytest

from compat_engine.plan import native
from compat_engine.plan.planner import Planner


@pytest.fixture(params=["IN_PYTHON", "IN_C"] if native.IS_IN_USE else ["IN_PYTHON"])
def halves(request, monkeypatch):
    """Runs the test with plans in Python, and with plans for the C extension."""
    monkeypatch.setattr(Planner, "halves", getattr(Planner, request.param))
