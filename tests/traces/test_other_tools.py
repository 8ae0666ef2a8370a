"""A debugger, a profiler and coverage use the hooks that watch a trace. Both sides must work."""

import contextlib
import cProfile
import io
import pdb
import pstats
import sys

import coverage
import pytest
from safety.crossings import ONE
from support import Gain, close, get, put

import compat

pytestmark = pytest.mark.filterwarnings("ignore::compat.CaptureWarning")


def helper(model, x):
    y = model(x)
    return y


def is_watched(before_reading=int):
    """Traces once for two calls, and again for a change. Returns how often it traced."""
    model, runs = Gain(1.0), []

    @compat.jit
    def f(x):
        runs.append(1)
        before_reading()
        return helper(model, x)

    f(ONE), f(ONE)
    put(model.w, get(model.w) + 1)
    close(f(ONE), 2 * ONE)
    return len(runs)


@contextlib.contextmanager
def profiled():
    with cProfile.Profile() as profile:
        yield
    calls = pstats.Stats(profile).stats[__file__, helper.__code__.co_firstlineno, "helper"][0]
    assert calls == 2


@contextlib.contextmanager
def covered():
    measured = coverage.Coverage(data_file=None, include=[__file__], config_file=False)
    with measured.collect():
        yield
    first = helper.__code__.co_firstlineno
    assert {first + 1, first + 2} <= set(measured.get_data().lines(__file__))


@pytest.mark.parametrize(
    "tools",
    [[], [profiled], [covered], [profiled, covered]],
    ids=lambda tools: "+".join(tool.__name__ for tool in tools),
)
def test_profiling_and_coverage(tools):
    hooks = sys.gettrace(), sys.getprofile()
    with contextlib.ExitStack() as stack:
        for tool in tools:
            stack.enter_context(tool())
        assert is_watched() == 2
    assert (sys.gettrace(), sys.getprofile()) == hooks


@pytest.fixture
def debugger():
    def make(commands):
        made = pdb.Pdb(
            stdin=io.StringIO(commands), stdout=io.StringIO(), nosigint=True, readrc=False
        )
        made.use_rawinput = False
        return made

    hook = sys.gettrace()
    yield make
    pdb.Pdb().clear_all_breaks()
    sys.settrace(hook)


def test_a_breakpoint_inside_the_function(debugger):
    session = debugger("p 'stopped', x.shape\ncontinue\n" * 2)
    assert is_watched(lambda: session.set_trace(sys._getframe(1))) == 2
    assert session.stdout.getvalue().count("('stopped', ())") == 2


def test_a_debugger_that_is_already_running(debugger):
    line = helper.__code__.co_firstlineno + 2
    session = debugger(f"break {__file__}:{line}\ncontinue\n" + "p 'at', y.shape\ncontinue\n" * 2)
    assert session.runcall(is_watched) == 2
    assert session.stdout.getvalue().count("('at', ())") == 2


def test_a_trace_made_at_a_debuggers_prompt_is_not_trusted(debugger):
    model = Gain(1.0)
    f = compat.jit(lambda x: model(x))
    session = debugger("p 'called', float(f(1.0))\ncontinue\n")
    session.runcall(lambda f: None, f)
    assert "('called', 1.0)" in session.stdout.getvalue()
    put(model.w, get(model.w) + 1)
    close(f(1.0), 2.0)
