"""Count how often each statement of the user's runs, and see whose `.sharding` is read."""

import ast
import builtins
import sys
from typing import TypeVar

from compat._tools.syntax.inference import last_name
from compat._tools.upgrade.runs.job import Probed, Spot

T = TypeVar("T")
_RAN, _READS = "__compat_ran__", "__compat_reads_sharding__"
_BLOCKS = ("body", "orelse", "finalbody")


class Probes:
    def __init__(self) -> None:
        self._spots: list[Spot] = []
        self._counts: dict[int, int] = {}
        self._variables: set[int] = set()
        vars(builtins).update({_RAN: self._ran, _READS: self._reads})

    def _ran(self, number: int) -> None:
        self._counts[number] += 1

    def _reads(self, number: int, value: T) -> T:
        adapter = sys.modules.get("compat_engine.adapters.flax")
        if adapter and adapter.is_state_leaf(value):
            self._variables.add(number)
        return value

    def instrument(self, module: ast.Module, path: str) -> None:
        for node in list(ast.walk(module)):
            for field in _BLOCKS:
                if isinstance(block := getattr(node, field, None), list):
                    block[:] = [it for statement in block for it in self._counted(statement, path)]
            match node:
                case ast.Attribute(value, "sharding", ast.Load()) if last_name(value) != "jax":
                    node.value = self._call(_READS, value, path, value)
                case ast.Call(function, [value]) if last_name(function) == "old_sharding":
                    node.args[0] = self._call(_READS, value, path, value)
        ast.fix_missing_locations(module)

    def _counted(self, statement: ast.stmt, path: str) -> list[ast.stmt]:
        """A docstring and a `__future__` import must stay first."""
        is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_text or getattr(statement, "module", None) == "__future__":
            return [statement]
        self._counts[len(self._spots)] = 0
        return [
            ast.copy_location(ast.Expr(self._call(_RAN, statement, path)), statement),
            statement,
        ]

    def _call(self, name: str, at: ast.stmt | ast.expr, path: str, *given: ast.expr) -> ast.Call:
        call = ast.Call(ast.Name(name, ast.Load()), [ast.Constant(len(self._spots)), *given], [])
        self._spots.append((path, at.lineno, at.col_offset))
        return ast.copy_location(call, at)

    def add_to(self, probed: Probed) -> None:
        counts = dict.fromkeys((self._spots[number] for number in self._counts), 0)
        for number, count in self._counts.items():  # A file may be loaded twice.
            counts[self._spots[number]] += count
        probed.unreached = [spot for spot, count in counts.items() if not count]
        probed.repeated = [spot for spot, count in counts.items() if count > 1]
        probed.variable_shardings = [self._spots[number] for number in self._variables]
