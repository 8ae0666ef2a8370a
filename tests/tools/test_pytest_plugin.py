import re

import pytest

pytestmark = pytest.mark.slow

TESTS = """
    import sys, unittest
    import compat, pytest

    def flags():
        return compat.set_graph_mode.current_value(), compat.set_graph_updates.current_value()

    @pytest.fixture
    def at_setup():
        return flags()

    def test_free(at_setup, request):
        assert at_setup == flags() and "jax" not in sys.modules
        print("RAN", request.node.name, *flags())

    @pytest.mark.graph_mode("shared")
    def test_pinned(request):
        print("RAN", request.node.name, *flags())

    class Case(unittest.TestCase):
        def test_method(self):
            print("RAN", "method", *flags())
"""


@pytest.fixture
def run(shell, monkeypatch):
    for name in ("COMPAT_GRAPH_MODE", "COMPAT_GRAPH_UPDATES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:xdist")  # slow to start
    shell.write(TESTS, "test_it.py", prelude=False)
    return lambda *options: shell.python("-m", "pytest", "-sq", "--strict-markers", *options)


def test_each_test_runs_once_in_each_mode(run):
    result = run("--graph-mode=legacy,tree", "-rp")
    assert "PASSED test_it.py::Case::test_method[tree]" in result.out
    assert result.status == 0, result.out + result.err
    assert re.findall("RAN (.*)", result.out) == [
        "test_free[legacy] True True",
        "test_free[tree] False False",
        "test_pinned[shared] True False",
        "method True True",
        "method False False",
    ]


def test_without_the_option_only_the_marker_counts(run):
    assert re.findall("RAN (.*)", run().out) == [
        "test_free True True",
        "test_pinned[shared] True False",
        "method True True",
    ]


def test_an_unknown_mode_is_refused(run):
    result = run("--graph-mode=legacy,graph")
    assert result.status == pytest.ExitCode.USAGE_ERROR
    assert "--graph-mode takes some of legacy, shared, tree" in result.err


def test_a_marker_on_one_parameter_is_refused(shell, run):
    tests = """
        import pytest
        @pytest.mark.parametrize("x", [pytest.param(1, marks=pytest.mark.graph_mode("tree"))])
        def test_it(x): ...
    """
    shell.write(tests, "test_it.py", prelude=False)
    assert "not in pytest.param" in run().err


@pytest.mark.parametrize(
    "selection", [["test_it.py::Case::test_method[tree]"], ["-k", "method and tree"]]
)
def test_a_unittest_method_can_be_selected_by_its_mode(run, selection):
    result = run("--graph-mode=legacy,tree", *selection)
    assert re.findall("RAN (.*)", result.out) == ["method False False"]


def test_a_project_with_its_own_compat_module_is_not_disturbed(shell, run):
    shell.write("MINE = True", "compat.py", prelude=False)
    tests = """
        import sys, pytest
        def test_it():
            ours = {"compat", "compat_engine", "graph_mode", "tree_mode"}
            assert not (ours | {"jax"}) & sys.modules.keys()
            import compat
            assert compat.MINE
    """
    shell.write(tests, "test_it.py", prelude=False)
    assert run().status == 0
    asked = run("--graph-mode=tree")
    assert asked.status == pytest.ExitCode.USAGE_ERROR
    assert "rename it or move it into a package" in asked.err


@pytest.mark.parametrize(
    ("marker", "registered", "passes"),
    [
        ("", "other", True),
        ("('v1')", "graph_mode(version): mine", True),
        ("('v1')", "other", False),
    ],
)
def test_a_projects_own_marker_is_left_alone(shell, run, marker, registered, passes):
    shell.write(f"[pytest]\nmarkers = {registered}", "pytest.ini", prelude=False)
    tests = f"import pytest\n@pytest.mark.graph_mode{marker}\ndef test_it(): ..."
    shell.write(tests, "test_it.py", prelude=False)
    result = run()
    assert ("1 passed" in result.out) == passes
    assert ("marker takes some of" in result.out) != passes


def test_a_projects_own_option_with_an_underscore_is_left_alone(shell, run):
    option = "def pytest_addoption(parser): parser.addoption('--graph_mode', default='eager')"
    shell.write(option, "conftest.py", prelude=False)
    assert run().status == 0
