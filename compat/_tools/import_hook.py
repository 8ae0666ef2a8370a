"""Act when the program imports `flax.nnx`, and no sooner: it may configure JAX first."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NNX = "flax.nnx"


def after_nnx_import(action: Callable[[], None]) -> None:
    if NNX in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(action))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != NNX or self._is_searching:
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
                vars(sys.modules["flax"])["nnx"] = module  # Python would do this only afterwards
                self._action()

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec
