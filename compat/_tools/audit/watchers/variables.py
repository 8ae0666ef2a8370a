"""Watch Variables for what a later Flax refuses: in-place operators, and metadata by assignment."""

import functools
import sys
from typing import Any

from compat._core.function import Function
from compat._tools.api_names import VALUE_NAMES
from compat._tools.audit.journal import Journal
from compat._tools.running import frames
from compat_engine.adapters import flax as flax_adapter

_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and xor or"
IN_PLACE = frozenset(f"__i{name}__" for name in _OPERATORS.split())


def install(journal: Journal) -> None:
    cls = flax_adapter.Variable
    if not flax_adapter.TAKES_METADATA_BY_ASSIGNMENT:
        return

    def watched(operator: Function) -> Function:
        @functools.wraps(operator)
        def in_place(variable: Any, other: Any) -> Any:
            if spot := frames.spot_of(sys._getframe(1)):
                journal.variable_uses.add((spot, ""))
            return operator(variable, other)

        return in_place

    assign = cls.__setattr__

    def watched_assign(variable: Any, name: str, value: Any) -> None:
        assign(variable, name, value)
        spot = name not in VALUE_NAMES and frames.spot_of(sys._getframe(1))
        if spot and not hasattr(type(variable), name):
            journal.variable_uses.add((spot, name))

    cls.__setattr__ = watched_assign
    for name in IN_PLACE & vars(cls).keys():
        setattr(cls, name, watched(vars(cls)[name]))
