"""`pytest --graph-mode=legacy,tree` and the `graph_mode` marker. It imports no JAX."""

import unittest
from collections.abc import Generator
from typing import Any

import pytest

import compat
from compat._tools.mode_flags import FLAGS
from compat._tools.report import Mode

_PARAMETER = "compat_mode"
_SELECTED = pytest.StashKey[list[Mode]]()
_MODE = pytest.StashKey[Mode]()


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run each test once in each of these modes of nnx-compat: legacy, shared, tree"
    parser.getgroup("nnx-compat").addoption("--graph-mode", metavar="MODE[,MODE]", help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = "graph_mode(*modes): run the test in these modes of nnx-compat, and in no other"
    config.addinivalue_line("markers", text)
    option = config.getoption("--graph-mode")
    names = [] if option is None else [name.strip() for name in option.split(",")]
    config.stash[_SELECTED] = [] if option is None else _checked(names, "--graph-mode")


def _checked(names: Any, source: str) -> list[Mode]:
    if not names or any(name not in tuple(FLAGS) for name in names):
        raise pytest.UsageError(f"{source} takes some of {', '.join(FLAGS)}, not {list(names)}")
    return list(dict.fromkeys(names))


def _modes(node: pytest.Item) -> list[Mode]:
    if marker := node.get_closest_marker("graph_mode"):
        return _checked(marker.args, f"{node.nodeid}: the graph_mode marker")
    return node.config.stash[_SELECTED]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if modes := _modes(metafunc.definition):
        if _PARAMETER not in metafunc.fixturenames:
            metafunc.fixturenames.append(_PARAMETER)
        metafunc.parametrize(_PARAMETER, modes)


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, None]:
    """pytest does not parametrize a `unittest.TestCase`, so its tests are collected again."""
    report = (yield).get_result()
    if not isinstance(collector, pytest.Class) or not issubclass(collector.obj, unittest.TestCase):
        return
    items = []
    for item in report.result:
        modes = _modes(item)
        items += [] if modes else [item]
        for mode in modes:
            method = getattr(collector.obj(item.name), item.name)
            copy = type(item).from_parent(collector, name=f"{item.name}[{mode}]", callobj=method)
            copy.name = copy.originalname = item.name  # only the test's id has the mode
            copy.stash[_MODE] = mode
            items.append(copy)
    report.result = items


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        marks = item.callspec.marks if hasattr(item, "callspec") else ()
        if any(mark.name == "graph_mode" for mark in marks):
            raise pytest.UsageError(
                f"{item.nodeid}: the graph_mode marker goes on a test, a class or a module, "
                "not in pytest.param"
            )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    """Around the fixtures too."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    mode = item.stash.get(_MODE, parameters.get(_PARAMETER) if _is_ours(item) else None)
    if mode is None:
        yield
        return
    graph, graph_updates = FLAGS[mode]
    with compat.set_graph_mode(graph), compat.set_graph_updates(graph_updates):
        yield


def _is_ours(item: pytest.Item) -> bool:
    return bool(item.config.stash[_SELECTED] or item.get_closest_marker("graph_mode"))
