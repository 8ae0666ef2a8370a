"""`pytest --graph-mode=legacy,tree` and the `graph_mode` marker.

pytest loads this in every project of the environment. Such a project may have a `compat.py` of its
own, or an old pytest, so nothing of `compat` is imported until a test is given a mode.
"""

from __future__ import annotations

import unittest
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import pytest

MODES = ("legacy", "shared", "tree")
_PARAMETER = "compat_mode"
_COPIED_FROM = "_compat_copied_from"
_MARKER = "graph_mode(*modes): run the test in these modes of nnx-compat, and in no other"


def pytest_addoption(parser: pytest.Parser) -> None:
    text = f"run each test once in each of these modes of nnx-compat: {', '.join(MODES)}"
    group = parser.getgroup("nnx-compat")
    group.addoption("--graph-mode", dest="nnx_compat_modes", metavar="MODE[,MODE]", help=text)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    _selected(config)


def _checked(names: Sequence[Any], source: str) -> list[str]:
    if not names or any(name not in MODES for name in names):
        raise pytest.UsageError(f"{source} takes some of {', '.join(MODES)}, not {list(names)}")
    try:
        import compat._tools.running.mode_flags  # noqa: F401
    except ImportError as error:
        raise pytest.UsageError(
            f"{source} needs nnx-compat's `compat` package: {error}. If the project has a module "
            "of that name, rename it or move it into a package."
        ) from error
    return list(dict.fromkeys(names))


def _selected(config: pytest.Config) -> list[str]:
    option = config.getoption("--graph-mode")
    if option is None:
        return []
    return _checked([name.strip() for name in option.split(",")], "--graph-mode")


def _is_ours(mark: pytest.Mark, config: pytest.Config) -> bool:
    """A project may have its own marker of this name: a bare one, or one that it registers."""
    if mark.name != "graph_mode" or not mark.args:
        return False
    registered = {line.split(":")[0].split("(")[0].strip() for line in _other_markers(config)}
    return mark.name not in registered or all(name in MODES for name in mark.args)


def _other_markers(config: pytest.Config) -> list[str]:
    return [line for line in config.getini("markers") if line != _MARKER]


def _modes(node: pytest.Item) -> list[str]:
    for mark in node.iter_markers():
        if _is_ours(mark, node.config):
            return _checked(mark.args, f"{node.nodeid}: the graph_mode marker")
    return _selected(node.config)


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
            copy.originalname = item.name
            setattr(copy, _COPIED_FROM, (item.name, mode))
            items.append(copy)
    report.result = items


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        marks = item.callspec.marks if hasattr(item, "callspec") else ()
        if any(_is_ours(mark, item.config) for mark in marks):
            raise pytest.UsageError(
                f"{item.nodeid}: the graph_mode marker goes on a test, a class or a module, "
                "not in pytest.param"
            )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    """Around the fixtures too."""
    if hasattr(item, _COPIED_FROM):
        # It was selected by its name with the mode, but `unittest` runs it by the method's.
        item.name, mode = getattr(item, _COPIED_FROM)
    elif hasattr(item, "callspec") and _modes(item):
        mode = item.callspec.params[_PARAMETER]
    else:
        yield
        return
    with _entered(mode):
        yield


def _entered(mode: Any) -> AbstractContextManager[None]:
    from compat._tools.running.mode_flags import entered

    return entered(mode)
