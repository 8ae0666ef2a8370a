"""Parse a module, and find its nodes by class, by name and by parent."""

import ast
import functools
import io
import re
import sys
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

from compat._tools.errors import ToolError

MAX_DEPTH = 200
"""Of the syntax tree. It bounds each climb to the root, and each recursion."""

NEWLINE = re.compile(r"\r\n|\r|\n")

NodeT = TypeVar("NodeT", bound=ast.AST)
Located = ast.stmt | ast.expr | ast.arg | ast.keyword | ast.alias
"""A node that has a place in the text."""
LocatedT = TypeVar("LocatedT", bound=Located)

# No rule tells these apart, and their fields are the same.
_READ_AS: dict[type, type[ast.AST]] = {
    ast.AsyncFunctionDef: ast.FunctionDef,
    ast.AsyncFor: ast.For,
    ast.AsyncWith: ast.With,
    getattr(ast, "TryStar", ast.Try): ast.Try,
}
# These fields hold text, or one of the few objects that all nodes share.
_WITHOUT_NODES = {"attr", "ctx", "id", "kind", "op", "ops", "type_comment"}
_FIELDS = {
    cls: [name for name in cls._fields if name not in _WITHOUT_NODES]
    for cls in vars(ast).values()
    if isinstance(cls, type) and issubclass(cls, ast.AST)
}


class SourceError(ToolError):
    """A file cannot be read as Python. The message gives the cause but not the file."""


def decode(content: bytes) -> tuple[str, str]:
    """The text, with its own line endings, and the encoding that Python reads it in."""
    try:
        lines = io.BytesIO(content.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        encoding, _ = tokenize.detect_encoding(lines.readline)
        return content.decode(encoding), encoding
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise SourceError(f"cannot be decoded: {error}") from error


def parse_quietly(text: str) -> ast.Module:
    """`ast.parse` without its warnings. Raises SyntaxError, or SourceError past a limit."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (RecursionError, MemoryError) as error:
        raise _too_deep() from error
    except ValueError as error:
        raise SourceError(f"does not parse: {error}") from error


def parse(text: str) -> ast.Module:
    """Raises SourceError unless this Python parses `text`."""
    try:
        return parse_quietly(text)
    except SyntaxError as error:
        raise SourceError(describe_syntax_error(error)) from error


def describe_syntax_error(error: SyntaxError, part: str = "") -> str:
    """No Python can tell a later one's syntax from a mistake, so this names both causes."""
    where = f"{part}line {error.lineno}: " if error.lineno else ""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"does not parse: {where}{error.msg} "
        f"(if its syntax is newer than {python}, run compat on a Python that knows it)"
    )


def _too_deep() -> SourceError:
    return SourceError(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def in_source_order(nodes: Iterable[LocatedT]) -> list[LocatedT]:
    """Of nodes that start together, the inner ones come first."""
    return sorted(nodes, key=lambda n: (n.lineno, n.col_offset, n.end_lineno, n.end_col_offset))


class Tree:
    """An `async def` is a `FunctionDef` here, and so on. The lists that it gives are its own."""

    def __init__(self, text: str) -> None:
        self.module = parse(text)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._by_class: dict[type, list[ast.AST]] = defaultdict(list)
        self._sorted: dict[type, list[Located]] = {}
        level: list[ast.AST] = [self.module]
        for _ in range(MAX_DEPTH):
            level = self._add(level)
        if level:
            raise _too_deep()

    def _add(self, level: list[ast.AST]) -> list[ast.AST]:
        """Returns the level below. This loop runs for every node, hence the locals."""
        below, parents, by_class, is_node = [], self._parents, self._by_class, ast.AST
        for node in level:
            cls = type(node)
            if cls in _READ_AS:
                cls = node.__class__ = _READ_AS[cls]
            by_class[cls].append(node)
            for field in _FIELDS[cls]:
                value = getattr(node, field)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, is_node):
                        parents[child] = node
                        below.append(child)
        return below

    def nodes(self, cls: type[LocatedT]) -> list[LocatedT]:
        """In source order, as `names` and `attributes` are."""
        if cls not in self._sorted:
            self._sorted[cls] = in_source_order(cast(list[Located], self._by_class[cls]))
        return cast(list[LocatedT], self._sorted[cls])

    def unordered(self, cls: type[NodeT]) -> list[NodeT]:
        return cast(list[NodeT], self._by_class[cls])

    def names(self, name: str) -> list[ast.Name]:
        return self._names.get(name, [])

    def attributes(self, *names: str) -> list[ast.Attribute]:
        """Each `x.name`, for one name after the other."""
        return [node for name in names for node in self._attributes.get(name, ())]

    @functools.cached_property
    def _names(self) -> dict[str, list[ast.Name]]:
        return self._grouped(ast.Name, "id")

    @functools.cached_property
    def _attributes(self) -> dict[str, list[ast.Attribute]]:
        return self._grouped(ast.Attribute, "attr")

    def _grouped(self, cls: type[LocatedT], field: str) -> dict[str, list[LocatedT]]:
        found = defaultdict(list)
        for node in self.nodes(cls):
            found[getattr(node, field)].append(node)
        return found

    def __contains__(self, node: ast.AST) -> bool:
        return node in self._parents or node is self.module

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self._parents.get(node):
            yield (node := parent)

    def enclosing(self, node: ast.AST, cls: type[NodeT]) -> NodeT | None:
        return next((around for around in self.ancestors(node) if isinstance(around, cls)), None)

    def is_within(self, node: ast.AST, whole: ast.AST) -> bool:
        return whole in (node, *self.ancestors(node))

    def is_in_pattern(self, node: ast.AST) -> bool:
        """Of a `case`, where a call would mean a class."""
        return self.enclosing(node, ast.pattern) is not None

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The statements that stand in one row with this one."""
        parent, fields = self.parent(statement), ("finalbody", "orelse", "body")
        blocks: list[list[ast.stmt]] = [getattr(parent, name, []) for name in fields]
        return next(block for block in blocks if block and block[0].lineno <= statement.lineno)

    def surely_precedes(self, statement: ast.stmt, node: Located) -> bool:
        """Whether `statement` has run by the time that `node` does."""
        is_before = (statement.lineno, statement.col_offset) < (node.lineno, node.col_offset)
        block = self.block(statement)
        return is_before and any(block is around for around in self.blocks_around(node))

    def blocks_around(self, node: ast.AST) -> Iterator[list[ast.stmt]]:
        around = (node, *self.ancestors(node))
        return (self.block(statement) for statement in around if isinstance(statement, ast.stmt))
