"""Python source parsed by LibCST, with its positions, scopes and imports resolved."""

import ast
import contextlib
import functools
import io
import re
import sys
import tokenize
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from compat._tools.api_names import Origin, split_path
from compat._tools.errors import ToolError
from compat._tools.syntax.positions import Position as Position, Positions, Span as Span
from compat._tools.syntax.scopes import Scopes
from compat._tools.syntax.tree import Tree

MAX_DEPTH = 200
"""Of the syntax tree. LibCST's parser overflows the C stack on much deeper code."""

NEWLINE = re.compile(r"\r\n|\r|\n")

NodeT = TypeVar("NodeT", bound=cst.CSTNode)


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


def parse_ast(text: str) -> ast.Module:
    """`ast.parse` without its warnings. Raises SyntaxError, or SourceError past a limit."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (RecursionError, MemoryError) as error:
        raise _too_deep() from error
    except ValueError as error:
        raise SourceError(f"does not parse: {error}") from error


def check_syntax(text: str) -> None:
    """Raise SourceError unless this Python parses `text` within the nesting limit."""
    try:
        pending: list[tuple[Any, int]] = [(parse_ast(text), 0)]
    except SyntaxError as error:
        where = f"line {error.lineno}: " if error.lineno else ""
        raise SourceError(f"does not parse: {where}{error.msg}") from error
    while pending:
        node, depth = pending.pop()
        # A level takes a character or more, but for a few, such as the statement around a call.
        is_one_line = getattr(node, "lineno", 0) == getattr(node, "end_lineno", None)
        if is_one_line and depth + node.end_col_offset - node.col_offset + 10 < MAX_DEPTH:
            continue
        # LibCST nests the operands of `a or b or c` and the loops of a comprehension.
        chain = node.values if isinstance(node, ast.BoolOp) else getattr(node, "generators", ())
        depth += max(len(chain), 1)
        if depth > MAX_DEPTH:
            raise _too_deep()
        pending += [(child, depth) for child in ast.iter_child_nodes(node)]


def _too_deep() -> SourceError:
    return SourceError(f"is nested deeper than the limit of {MAX_DEPTH} levels")


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 20 * MAX_DEPTH)
    try:
        yield
    except RecursionError as error:
        raise _too_deep() from error
    finally:
        sys.setrecursionlimit(limit)


class Source:
    """One module, and answers about its nodes. Raises SourceError if `text` does not parse."""

    def __init__(self, text: str) -> None:
        text = NEWLINE.sub("\n", text)
        check_syntax(text)
        self.lines = text.split("\n")
        with _room_to_recurse():
            try:
                self.module = cst.parse_module(text)
            except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
                cause = " ".join(str(error).splitlines()[:2])
                raise SourceError(f"does not parse with LibCST: {cause}") from error
            self._tree = Tree(self.module)
            self._scopes = Scopes(self.module)
        self.scopes = set(self._scopes.entered.values())
        self._positions = Positions(self._tree)
        self._nodes: dict[type, list[Any]] = {}
        paths = list(self._find_paths())
        self._paths = {id(node): found for node, found in paths}
        api_name = functools.cache(_api_name)
        self._api_names = {key: api_name(found) for key, found in self._paths.items()}
        imported = (node for node, found in paths if any(found))
        self.imported_names: list[cst.Name | cst.Attribute] = self._tree.in_source_order(imported)
        """The names and dotted names that may come from an import or from `builtins`."""
        self._bound_names = [node for node, _ in paths]

    def bound_names(self) -> list[cst.Name | cst.Attribute]:
        """The names and dotted names that have `bindings`, in source order."""
        return self._tree.in_source_order(self._bound_names)

    def close(self) -> None:
        """Scopes and bindings are of no use afterwards, and the tree is freed sooner."""
        self._scopes.break_cycles()

    def _find_paths(self) -> Iterator[tuple[cst.CSTNode, frozenset[str]]]:
        """For each name that is read and bound, and for each dotted name that it starts."""
        parents, path_of = self._tree.parents, functools.cache(imported_path)
        for access in self._scopes.accesses.values():
            node = access.node
            if not access.referents or type(node) not in (cst.Name, cst.Attribute):
                continue
            paths = frozenset(map(path_of, access.referents))
            if type(node) is cst.Attribute:  # after `import a.b`
                paths = _extended(paths, (get_full_name_for_node(node) or "").partition(".")[2])
            yield node, paths
            while type(outer := parents[id(node)]) is cst.Attribute:
                node, paths = outer, _extended(paths, outer.attr.value)
                yield node, paths

    def nodes(self, cls: type[NodeT]) -> list[NodeT]:
        """The nodes of exactly this class, in source order. `Tree` says which classes have none."""
        if cls not in self._nodes:
            self._nodes[cls] = self._tree.in_source_order(self._tree.by_type[cls])
        return self._nodes[cls].copy()

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._tree.parents[id(node)]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        return self._tree.ancestors(node)

    def enclosing(self, node: cst.CSTNode, node_type: type[NodeT]) -> NodeT | None:
        # By exact class, since `isinstance` is slow for LibCST's abstract ones.
        return next((a for a in self.ancestors(node) if type(a) is node_type), None)

    def span(self, node: cst.CSTNode) -> Span:
        """Without the node's own parentheses. Slow at first for each statement, so ask last."""
        with _room_to_recurse():
            return self._positions.span(node)

    def outer_span(self, node: cst.BaseExpression) -> Span:
        """With the node's own parentheses."""
        if not node.lpar:
            return self.span(node)
        return Span(self.span(node.lpar[0]).start, self.span(node.rpar[-1]).end)

    def name_position(self, node: cst.CSTNode) -> tuple[int, int]:
        """The line and column, both from 1, of a name or of the last part of a dotted name."""
        start = self.span(node.attr if isinstance(node, cst.Attribute) else node).start
        return start.line, start.offset + 1

    def is_exact(self, line: int) -> bool:
        """Whether positions on this line hold. LibCST drops a few odd kinds of whitespace."""
        with _room_to_recurse():
            printed = self._positions.printed_line(line)
        return printed == (self.lines[line - 1] if line <= len(self.lines) else None)

    def text(self, node: cst.BaseExpression) -> str:
        """The expression as it is written."""
        start, end = self.outer_span(node)
        lines = self.lines[start.line - 1 : end.line]
        lines[-1] = lines[-1][: end.offset]
        return "\n".join(lines)[start.offset :]

    def comments_within(self, node: cst.CSTNode) -> list[cst.Comment]:
        start, end = self.span(node)
        below = (comment for comment in self.nodes(cst.Comment) if node in self.ancestors(comment))
        return [comment for comment in below if start < self.span(comment).start < end]

    def scope(self, node: cst.CSTNode) -> metadata.Scope:
        entered, parents = self._scopes.entered, self._tree.parents
        while id(node) not in entered:
            node = parents[id(node)]
        return entered[id(node)]

    def bindings(self, node: cst.CSTNode) -> set[metadata.BaseAssignment]:
        """What may have bound the name that `node` reads, or with which a dotted name starts."""
        while not (access := self._scopes.accesses.get(id(node))) and type(node) is cst.Attribute:
            node = node.value
        return set(access.referents) if access else set()

    def paths(self, node: cst.CSTNode) -> set[str]:
        """The absolute dotted names that `node` may refer to; "" for what was not imported."""
        return set(self._paths.get(id(node), ()))

    def api_name(self, node: cst.CSTNode) -> tuple[Origin, str] | None:
        """The name in `flax.nnx` or `compat` that `node` surely refers to, under any spelling."""
        return self._api_names.get(id(node))

    def nnx_name(self, node: cst.CSTNode) -> str | None:
        """`X`, if `node` surely is `flax.nnx.X`."""
        name = self.api_name(node)
        return name[1] if name and name[0] is Origin.NNX else None


def _extended(paths: frozenset[str], attribute: str) -> frozenset[str]:
    return frozenset(path and f"{path}.{attribute}" for path in paths) if any(paths) else paths


def _api_name(paths: frozenset[str]) -> tuple[Origin, str] | None:
    names = set(map(split_path, paths))
    return names.pop() if len(names) == 1 else None


def bound_name(alias: cst.ImportAlias) -> str:
    """The name that an import binds: `flax` for `import flax.nnx`."""
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


def import_aliases(binding: metadata.BaseAssignment) -> list[cst.ImportAlias]:
    """The parts of an import statement that made `binding`."""
    node = getattr(binding, "node", None)
    if not isinstance(node, cst.Import | cst.ImportFrom) or isinstance(node.names, cst.ImportStar):
        return []
    return [alias for alias in node.names if bound_name(alias) == binding.name.partition(".")[0]]


def imported_path(binding: metadata.BaseAssignment) -> str:
    """The absolute dotted name of what `binding`'s first name holds, or "" if it is unknown."""
    if isinstance(binding, metadata.BuiltinAssignment):
        return f"builtins.{binding.name}"
    aliases = import_aliases(binding)
    if not aliases:
        return ""
    alias, node = aliases[-1], getattr(binding, "node", None)
    if not isinstance(node, cst.ImportFrom):
        return alias.evaluated_name if alias.asname else bound_name(alias)
    if node.relative or node.module is None:
        return ""
    return f"{get_full_name_for_node(node.module)}.{alias.evaluated_name}"
