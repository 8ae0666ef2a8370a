"""What a name stands for, by Python's rules of scope. A name is worked out when it is asked for."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast, get_args

from compat._tools.syntax.tree import Located, Tree

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Scope = ast.Module | ast.ClassDef | ast.FunctionDef | ast.Lambda | Comprehension
_SCOPES = frozenset(get_args(Scope))
_TYPE_PARAMETERS = [
    vars(ast)[n] for n in ("TypeVar", "TypeVarTuple", "ParamSpec") if n in vars(ast)
]

_Moment = tuple[int, int]
"""A line and an offset. Within one scope, code is taken to run in the order of its text."""
_AT_ONCE = (0, 0)


@dataclass(frozen=True, eq=False)
class Binding:
    node: ast.AST
    """A name that is assigned, a parameter, an import's alias, a `def`, a `class` and so on."""
    since: _Moment
    imported: str = ""
    """The dotted name of what an import binds, with one leading dot if that is relative."""

    @property
    def path(self) -> str:
        """`imported`, if that is absolute."""
        return "" if self.imported.startswith(".") else self.imported


@dataclass(eq=False)
class Symbol:
    """One name in one scope."""

    name: str
    scope: Scope
    bindings: list[Binding] = field(default_factory=list)
    """The earliest first."""
    imports: dict[int, list[Binding]] = field(default_factory=dict)
    """By the `id` of their block, and without the repeats that a notebook's cells have."""

    @functools.cached_property
    def first_by_path(self) -> list[Binding]:
        """All that tells where the name may come from, however often it is bound."""
        return list({binding.path: binding for binding in reversed(self.bindings)}.values())


def bound_name(alias: ast.alias) -> str:
    """The name that an import binds: `flax` for `import flax.nnx`."""
    return alias.asname or alias.name.partition(".")[0]


def _end(node: ast.AST) -> _Moment:
    return vars(node)["end_lineno"], vars(node)["end_col_offset"]


class Scopes:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._symbols: dict[str, dict[Scope, Symbol]] = {}
        self._reads: dict[str, dict[Symbol | None, list[ast.Name]]] = {}
        self._binders: dict[str, list[ast.AST]] = defaultdict(list)
        """Apart from the names that are assigned."""
        for name, node in _binders(tree):
            if name:
                self._binders[name].append(node)
        declarations: list[ast.Global | ast.Nonlocal]
        declarations = [*tree.unordered(ast.Global), *tree.unordered(ast.Nonlocal)]
        self._declared = {(self.scope(d), name): d for d in declarations for name in d.names}

    def scope(self, node: ast.AST) -> Scope:
        """The one in which `node` is evaluated."""
        inner = node
        for outer in self._tree.ancestors(node):
            if type(outer) in _SCOPES and self._opens_for(outer, inner, node):
                return cast(Scope, outer)
            inner = outer
        return self._tree.module

    def _opens_for(self, scope: ast.AST, child: ast.AST, node: ast.AST) -> bool:
        """Not for decorators, defaults, annotations, bases or the first iterable."""
        if isinstance(scope, Comprehension):
            return not self._tree.is_within(node, scope.generators[0].iter)
        return child is scope.body if isinstance(scope, ast.Lambda) else isinstance(child, ast.stmt)

    def symbols(self, name: str) -> dict[Scope, Symbol]:
        if name not in self._symbols:
            self._symbols[name] = self._bind(name)
        return self._symbols[name]

    def reads(self, symbol: Symbol) -> list[ast.Name]:
        """From any scope. `del` counts too."""
        if symbol.name not in self._reads:
            found = self._reads.setdefault(symbol.name, defaultdict(list))
            for node in self._tree.names(symbol.name):
                if not isinstance(node.ctx, ast.Store):
                    found[self.symbol(node)].append(node)
        return self._reads[symbol.name][symbol]

    def symbol(self, node: ast.Name) -> Symbol | None:
        symbol = self.look_up(node.id, scope := self.scope(node))
        is_read_in_class = isinstance(scope, ast.ClassDef) and isinstance(node.ctx, ast.Load)
        if not (symbol and symbol.scope is scope and is_read_in_class):
            return symbol
        # Until a class body binds a name, it reads the global, as in `nnx = nnx`.
        is_bound = self.reaching(node, symbol, symbol.bindings[:1])
        return symbol if is_bound else self.look_up(node.id, self._tree.module)

    def look_up(self, name: str, scope: Scope) -> Symbol | None:
        """What `name` would be there. None for a builtin, or for what a star import binds."""
        symbols = self.symbols(name)
        return next(filter(None, map(symbols.get, self._searched(name, scope))), None)

    def reaching(self, node: Located, symbol: Symbol, bindings: list[Binding]) -> list[Binding]:
        """Those of the symbol's `bindings` that may have run before `node` does."""
        if self.scope(node) is not symbol.scope:
            return bindings
        start = node.lineno, node.col_offset
        return [binding for binding in bindings if binding.since <= start]

    def _searched(self, name: str, scope: Scope) -> Iterator[Scope]:
        first = scope
        while not isinstance(scope, ast.Module):
            if scope is first or not isinstance(scope, ast.ClassDef):
                declaration = self._declared.get((scope, name))
                if isinstance(declaration, ast.Global):
                    break
                if declaration is None:
                    yield scope
            scope = self.scope(scope)
        yield self._tree.module

    def _bind(self, name: str) -> dict[Scope, Symbol]:
        assigned = (node for node in self._tree.names(name) if isinstance(node.ctx, ast.Store))
        found = [self._binding(node) for node in (*assigned, *self._binders.get(name, ()))]
        owners = {scope for scope, _ in found} | {self._tree.module}
        symbols: dict[Scope, Symbol] = {}
        for scope, binding in found:
            home = next(s for s in self._searched(name, scope) if s in owners)
            if home is not scope:  # through `global` or `nonlocal`, at any time
                binding = Binding(binding.node, _AT_ONCE, binding.imported)
            symbols.setdefault(home, Symbol(name, home)).bindings.append(binding)
        for symbol in symbols.values():
            symbol.bindings.sort(key=lambda binding: binding.since)
            for binding in symbol.bindings:
                if isinstance(alias := binding.node, ast.alias):
                    block = self._tree.block(self._tree.statement(alias))
                    earlier = symbol.imports.setdefault(id(block), [])
                    if (alias.name, binding.imported) not in map(_what_is_imported, earlier):
                        earlier.append(binding)
        return symbols

    def imports(self, symbol: Symbol, node: Located) -> list[Binding]:
        """Those that may have bound it before `node` runs. Only the nearest, if one surely has."""
        start = node.lineno, node.col_offset
        for block in self._tree.blocks_around(node):
            if surely := [b for b in symbol.imports.get(id(block), ()) if _end(b.node) <= start]:
                return surely
        return self.reaching(node, symbol, [b for each in symbol.imports.values() for b in each])

    def _binding(self, node: ast.AST) -> tuple[Scope, Binding]:
        tree, scope = self._tree, self.scope(node)
        parent = tree.parent(node)
        if isinstance(node, ast.arg):
            function = tree.parent(parent)
            assert isinstance(function, ast.FunctionDef | ast.Lambda)
            return function, Binding(node, _AT_ONCE)
        if type(node) in _TYPE_PARAMETERS and isinstance(parent, ast.FunctionDef | ast.ClassDef):
            return parent, Binding(node, _AT_ONCE)
        if isinstance(node, ast.alias):
            return scope, Binding(node, _end(node), imported_path(parent, node))
        if isinstance(node, ast.ExceptHandler):
            return scope, Binding(node, (node.lineno, node.col_offset))
        while isinstance(parent, ast.Tuple | ast.List | ast.Starred):
            parent = tree.parent(parent)
        if isinstance(node, ast.Name):
            match parent:
                case ast.comprehension():
                    return scope, Binding(node, _AT_ONCE)
                case ast.For():
                    return scope, Binding(node, _end(parent.iter))
                case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
                    while isinstance(scope, Comprehension):
                        scope = self.scope(scope)
                    return scope, Binding(node, _end(parent))
        return scope, Binding(node, _end(node))


def _what_is_imported(binding: Binding) -> tuple[str, str]:
    return vars(binding.node)["name"], binding.imported


def _binders(tree: Tree) -> Iterator[tuple[str | None, ast.AST]]:
    yield from ((node.arg, node) for node in tree.unordered(ast.arg))
    yield from ((bound_name(node), node) for node in tree.unordered(ast.alias))
    yield from ((node.rest, node) for node in tree.unordered(ast.MatchMapping))
    named = ast.FunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar
    for cls in (*named, *_TYPE_PARAMETERS):
        yield from ((vars(node)["name"], node) for node in tree.unordered(cls))


def imported_path(statement: ast.AST, alias: ast.alias) -> str:
    if not isinstance(statement, ast.ImportFrom):
        return alias.name if alias.asname else bound_name(alias)
    module = f"{statement.module}." if statement.module else ""
    return "." * bool(statement.level) + module + alias.name
