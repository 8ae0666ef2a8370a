"""The arguments of a call, and the parameters of a function."""

import ast
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Arguments(NamedTuple):
    unnamed: Sequence[ast.expr] = ()
    keywords: Sequence[ast.keyword] = ()
    """With each `**x`."""

    @classmethod
    def of(cls, call: ast.Call | None) -> "Arguments":
        return cls(call.args, call.keywords) if call else cls()

    @property
    def positional(self) -> list[ast.expr]:
        """The leading arguments, whose positions are known."""
        return list(itertools.takewhile(lambda a: not isinstance(a, ast.Starred), self.unnamed))

    @property
    def named(self) -> dict[str, ast.expr]:
        return {keyword.arg: keyword.value for keyword in self.keywords if keyword.arg}

    @property
    def values(self) -> list[ast.expr]:
        """All of them, without their names and stars."""
        unnamed = (a.value if isinstance(a, ast.Starred) else a for a in self.unnamed)
        return [*unnamed, *(keyword.value for keyword in self.keywords)]

    @property
    def hides_positions(self) -> bool:
        return any(isinstance(argument, ast.Starred) for argument in self.unnamed)

    @property
    def hides_keywords(self) -> bool:
        return any(keyword.arg is None for keyword in self.keywords)

    @property
    def has_star(self) -> bool:
        return self.hides_positions or self.hides_keywords

    def get(self, position: int, *names: str) -> ast.expr | None:
        """What a parameter is given, by its position or by one of its names."""
        leading = Arguments(self.unnamed[: position + 1]).positional
        given = [*leading[position:], *(self.named.get(name) for name in names)]
        return next(filter(None, given), None)


def parameters(function: ast.AST | None) -> list[ast.arg]:
    """The positional parameters of a `def` or `lambda`."""
    if not isinstance(function, ast.FunctionDef | ast.Lambda):
        return []
    return [*function.args.posonlyargs, *function.args.args]


def default_of(signature: ast.arguments, parameter: ast.arg) -> ast.expr | None:
    positional = reversed([*signature.posonlyargs, *signature.args])
    defaults = dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
    defaults.update(zip(positional, reversed(signature.defaults), strict=False))
    return defaults.get(parameter)
