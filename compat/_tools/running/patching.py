"""Patch JAX and Flax when the program imports them, and no sooner: it may configure them first."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from compat._core.call import observer

NNX = "flax.nnx"


def patch(running: ExitStack, owner: object, name: str, value: object) -> None:
    """For as long as the program runs."""
    if isinstance(owner, type) and name not in vars(owner):
        running.callback(delattr, owner, name)
    else:
        running.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def observe_from_import(install: Callable[[], None]) -> None:
    """Call `install`, which installs an observer, before the program can use Flax or `compat`."""
    observer.install(_FlaxFirst())
    after_import(NNX, install)


class _FlaxFirst(observer.Observer):
    """Stands in until Flax is imported: a watcher cannot load during an import of the core."""

    def loading(self, name: str) -> None:
        if not name.startswith("set_graph_"):
            importlib.import_module(NNX)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                package, _, attribute = name.rpartition(".")
                if package:  # Python would do this only afterwards.
                    vars(sys.modules[package])[attribute] = module
                self._action()

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec
