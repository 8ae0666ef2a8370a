"""One module, with what its names refer to."""

import ast
import builtins
import functools
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar, cast

from compat._tools.api_names import Origin, split_path
from compat._tools.syntax.positions import PlacedTree
from compat._tools.syntax.scopes import Binding, Scopes, Symbol, bound_name, imported_path
from compat._tools.syntax.tree import in_source_order

Reference = ast.Name | ast.Attribute
"""A name or a dotted name."""

_BUILTINS = frozenset(vars(builtins))

P = ParamSpec("P")
T = TypeVar("T")


class Source(PlacedTree):
    """Raises SourceError if `text` does not parse."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.scopes = Scopes(self)
        self.answers: dict[Hashable, object] = {}
        """For `remembered`."""
        self._paths: dict[ast.AST, frozenset[str]] = {}
        aliases = self.unordered(ast.alias)
        self._imported = set(map(bound_name, aliases))
        self._from_api = {
            bound_name(alias)
            for alias in aliases
            if imported_path(self.parent(alias), alias).partition(".")[0] in ("flax", "compat")
        }
        """Resolving a name is slow, and most need none."""

    @functools.cached_property
    def api_references(self) -> list[Reference]:
        """The names and dotted names that are read, and may come from Flax or `compat`."""
        found: list[Reference] = []
        for name in self._from_api:
            node: ast.AST
            for node in filter(lambda node: any(self.paths(node)), self.names(name)):
                while isinstance(node, Reference) and isinstance(node.ctx, ast.Load):
                    found.append(node)
                    node = self.parent(node)
        return in_source_order(found)

    def symbol(self, node: ast.AST | None) -> Symbol | None:
        return self.scopes.symbol(node) if isinstance(node, ast.Name) else None

    def imports(self, node: ast.AST) -> list[Binding]:
        """Those that may have bound the name with which `node` starts."""
        root = root_name(node)
        if not isinstance(root, ast.Name) or not (symbol := self.symbol(root)):
            return []
        return self.scopes.imports(symbol, root)

    def paths(self, node: ast.AST) -> frozenset[str]:
        """The absolute dotted names that `node` may refer to. "" is any other binding."""
        if node not in self._paths:
            self._paths[node] = self._find_paths(node)
        return self._paths[node]

    def _find_paths(self, node: ast.AST) -> frozenset[str]:
        if isinstance(node, ast.Attribute):
            return frozenset(path and f"{path}.{node.attr}" for path in self.paths(node.value))
        if not isinstance(node, ast.Name) or isinstance(node.ctx, ast.Store):
            return frozenset()
        symbol = self.symbol(node) if node.id in self._imported or node.id in _BUILTINS else None
        if symbol and (bindings := self.scopes.reaching(node, symbol, symbol.first_by_path)):
            return frozenset(binding.path for binding in bindings)
        return frozenset([f"builtins.{node.id}"] if node.id in _BUILTINS else [])

    def is_surely(self, node: ast.AST, *paths: str) -> bool:
        """Whether `node` can only refer to one of these."""
        return bool(self.paths(node)) and self.paths(node).issubset(paths)

    def api_name(self, node: ast.AST) -> tuple[Origin, str] | None:
        """The name in `flax.nnx` or `compat` that `node` surely refers to, under any spelling."""
        may_be = getattr(root_name(node), "id", None) in self._from_api
        return _api_name(self.paths(node)) if may_be else None

    def api_member(self, node: ast.AST) -> str:
        """`X`, if `node` surely is `flax.nnx.X` or `compat.X`. Empty if not."""
        name = self.api_name(node)
        return name[1] if name else ""

    def nnx_name(self, node: ast.AST) -> str | None:
        """`X`, if `node` surely is `flax.nnx.X`."""
        name = self.api_name(node)
        return name[1] if name and name[0] is Origin.NNX else None


def remembered(
    question: Callable[Concatenate[Source, P], T],
) -> Callable[Concatenate[Source, P], T]:
    """For a question about a whole file that each site asks, which would take quadratic time."""

    @functools.wraps(question)
    def ask(source: Source, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = question, *args, *kwargs.items()
        if key not in source.answers:
            source.answers[key] = question(source, *args, **kwargs)
        return cast(T, source.answers[key])

    return ask


def root_name(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node


@functools.lru_cache(maxsize=4096)
def _api_name(paths: frozenset[str]) -> tuple[Origin, str] | None:
    names = set(map(split_path, paths))
    return names.pop() if len(names) == 1 else None
