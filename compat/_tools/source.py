"""Python source parsed by LibCST, with its positions, scopes and imports resolved."""

import ast
import contextlib
import io
import re
import sys
import tokenize
import warnings
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from compat._tools.api_names import Origin, split_path
from compat._tools.errors import ToolError

MAX_DEPTH = 200
"""Of the syntax tree. LibCST's parser overflows the C stack on much deeper code."""

NEWLINE = re.compile(r"\r\n|\r|\n")

NodeT = TypeVar("NodeT", bound=cst.CSTNode)


class SourceError(ToolError):
    """A file cannot be read as Python. The message gives the cause but not the file."""


class Position(NamedTuple):
    line: int
    """From 1."""
    offset: int
    """In characters from 0."""


class Span(NamedTuple):
    start: Position
    end: Position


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
        pending: list[tuple[ast.AST, int]] = [(parse_ast(text), 0)]
    except SyntaxError as error:
        where = f"line {error.lineno}: " if error.lineno else ""
        raise SourceError(f"does not parse: {where}{error.msg}") from error
    while pending:
        node, depth = pending.pop()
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
            wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
            self._ranges = wrapper.resolve(metadata.PositionProvider)
            self._parents = wrapper.resolve(metadata.ParentNodeProvider)
            self._scopes = wrapper.resolve(metadata.ScopeProvider)
            self._printed_lines = self.module.code.split("\n")
        self.scopes = {scope for scope in self._scopes.values() if scope is not None}
        self._accesses: dict[cst.CSTNode, metadata.Access] = {
            access.node: access for scope in self.scopes for access in scope.accesses
        }
        self._nodes_by_type: dict[type, list[cst.CSTNode]] = {}
        for node in sorted(self._parents.keys() & self._ranges.keys(), key=self.span):
            self._nodes_by_type.setdefault(type(node), []).append(node)

    def nodes(self, cls: type[NodeT]) -> list[NodeT]:
        """The nodes of exactly this class, in source order."""
        return [node for node in self._nodes_by_type.get(cls, ()) if isinstance(node, cls)]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, node_type: type[NodeT]) -> NodeT | None:
        return next((a for a in self.ancestors(node) if isinstance(a, node_type)), None)

    def span(self, node: cst.CSTNode) -> Span:
        """Without the node's own parentheses."""
        start, end = self._ranges[node].start, self._ranges[node].end
        return Span(Position(start.line, start.column), Position(end.line, end.column))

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
        return self._printed_lines[line - 1 : line] == self.lines[line - 1 : line]

    def text(self, node: cst.BaseExpression) -> str:
        """The expression as it is written."""
        start, end = self.outer_span(node)
        lines = self.lines[start.line - 1 : end.line]
        lines[-1] = lines[-1][: end.offset]
        return "\n".join(lines)[start.offset :]

    def scope(self, node: cst.CSTNode) -> metadata.Scope:
        return next(s for n in (node, *self.ancestors(node)) if (s := self._scopes.get(n)))

    def bindings(self, node: cst.CSTNode) -> set[metadata.BaseAssignment]:
        """What may have bound the name that `node` reads, or with which a dotted name starts."""
        while node not in self._accesses and isinstance(node, cst.Attribute):
            node = node.value
        return set(self._accesses[node].referents) if node in self._accesses else set()

    def paths(self, node: cst.CSTNode) -> set[str]:
        """The absolute dotted names that `node` may refer to; "" for what was not imported."""
        parts: list[str] = []
        root = node
        while isinstance(root, cst.Attribute):
            parts.insert(0, root.attr.value)
            root = root.value
        if not isinstance(root, cst.Name):
            return set()
        imported = {imported_path(binding) for binding in self.bindings(node)}
        return {path and ".".join([path, *parts]) for path in imported}

    def api_name(self, node: cst.CSTNode) -> tuple[Origin, str] | None:
        """The name in `flax.nnx` or `compat` that `node` surely refers to, under any spelling."""
        names = {split_path(path) for path in self.paths(node)}
        return names.pop() if len(names) == 1 else None

    def nnx_name(self, node: cst.CSTNode) -> str | None:
        """`X`, if `node` surely is `flax.nnx.X`."""
        name = self.api_name(node)
        return name[1] if name and name[0] is Origin.NNX else None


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
