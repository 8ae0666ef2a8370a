"""Add the imports that rewrites need, and prune those that they leave unused."""

import ast
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.migrate.editing import import_edits
from compat._tools.migrate.editing.edits import Edit
from compat._tools.migrate.editing.import_edits import Import
from compat._tools.syntax import inference
from compat._tools.syntax.scopes import Scope, Symbol, bound_name
from compat._tools.syntax.source import Source, remembered, root_name
from compat._tools.syntax.tree import Located


class _Module(NamedTuple):
    statement: str
    name: str
    spare_name: str
    """For a file in which the name is taken."""


_MODULES = {
    "compat": _Module("import compat", "compat", "nnx_compat"),
    "functools": _Module("import functools", "functools", "std_functools"),
    "flax.nnx": _Module("from flax import nnx", "nnx", "flax_nnx"),
}


class Imports:
    """The changes to one module's imports."""

    def __init__(
        self, source: Source, used_elsewhere: set[str], reserved: set[str], others_need_nnx: bool
    ) -> None:
        self._source, self._others_need_nnx = source, others_need_nnx
        self._kept, self._reserved = set(used_elsewhere), reserved
        self._added: dict[ast.stmt, set[str]] = defaultdict(set)
        """By the statement before which they go."""
        self._dropped: set[ast.AST] = set()
        self._is_gone: dict[tuple[Symbol, str], bool] = {}
        """Whether all uses of an import are dropped. A file may repeat the import."""

    def spell(self, module: str, beside: Located) -> str:
        """A name for `module` that holds wherever the imported name `beside` does.

        If `beside` is no imported name, the name holds in the whole module.
        """
        source, anchors = self._source, self._anchors(beside)
        for name in _names_of(source, module):
            symbol = source.scopes.look_up(name, source.scopes.scope(beside))
            if symbol and self._serves(symbol, module, beside, anchors):
                self._kept.add(name)
                return name
        statement, usual, spare = _MODULES[module]
        names = itertools.chain([usual, spare], (f"{spare}{n}" for n in itertools.count(2)))
        name = next(n for n in names if _is_free(source, n, module, n in self._reserved))
        for anchor in anchors:
            self._added[anchor].add(statement if name == usual else f"{statement} as {name}")
        return name

    def drop(self, reference: ast.AST) -> None:
        """Note that a rewrite removes this use of an imported name."""
        self._dropped.add(root_name(reference))

    def edits(self, *, may_prune: bool, ignored_lines: set[int]) -> Iterator[Edit]:
        source, added = self._source, self._without_repeats()
        statements: list[Import] = [*source.nodes(ast.Import), *source.nodes(ast.ImportFrom)]
        for node in statements if may_prune and self._dropped else ():
            unused = list(filter(self._is_unused, node.names))
            start, end = source.span(node)
            if not unused or ignored_lines.intersection(range(start.line, end.line + 1)):
                continue
            if unused == node.names:
                yield import_edits.replace_statement(source, node, added.pop(node, []))
            else:
                yield from import_edits.remove_aliases(source, node, unused)
        for anchor, lines in added.items():
            yield import_edits.insert_before(source, anchor, lines)

    def _anchors(self, reference: Located) -> list[ast.stmt]:
        """The statements before which an import reaches as far as the one behind `reference`."""
        source = self._source
        symbol, anchors = source.symbol(root_name(reference)), []
        for binding in source.imports(reference):
            statement = source.statement(binding.node)
            is_under_global = symbol and source.scopes.scope(statement) is not symbol.scope
            anchors.append(_top_statement(source, statement) if is_under_global else statement)
        earlier = (s for s in _top_imports(source) if source.surely_precedes(s, reference))
        return anchors or [next(earlier, None) or _top_statement(source, reference)]

    def _serves(self, symbol: Symbol, module: str, at: Located, anchors: list[ast.stmt]) -> bool:
        source = self._source
        if [binding.path for binding in symbol.first_by_path] != [module]:
            return False
        for statement in (source.statement(b.node) for b in source.scopes.imports(symbol, at)):
            if source.surely_precedes(statement, at) or anchors == [statement]:
                return True
            # An import in the same block as the anchor, such as one `try`, runs whenever that does.
            is_beside = all(source.block(anchor) is source.block(statement) for anchor in anchors)
            if is_beside and source.span(statement) < source.span(at):
                return True
        return False

    def _without_repeats(self) -> dict[ast.stmt, list[str]]:
        """The imports to add, less those that an earlier one in the same scope makes needless."""
        source, found = self._source, {}
        made: set[tuple[str, Scope, int]] = set()
        for anchor in sorted(self._added, key=source.span):
            scope, blocks = source.scopes.scope(anchor), list(map(id, source.blocks_around(anchor)))
            lines = self._added[anchor]
            new = [line for line in lines if not any((line, scope, b) in made for b in blocks)]
            made.update((line, scope, blocks[0]) for line in new)
            found[anchor] = sorted(new, key=lambda line: (line.startswith("from"), line))
        return found

    def _is_unused(self, alias: ast.alias) -> bool:
        """Whether rewrites removed the last use. An import that was never used is not ours."""
        source, name = self._source, bound_name(alias)
        symbol = source.scopes.look_up(name, source.scopes.scope(alias))
        if symbol is None or name in self._kept or alias.asname == alias.name:
            return False
        key = symbol, _imported_as(alias)
        if key not in self._is_gone:
            uses = _uses(source, symbol).get(key[1], [])
            self._is_gone[key] = bool(uses) and self._dropped.issuperset(uses)
        if not self._is_gone[key]:
            return False
        return not (_is_quoted(source, name) or (_loads_nnx(source, alias) and self._needs_nnx))

    @functools.cached_property
    def _needs_nnx(self) -> bool:
        """`import flax` does not load `flax.nnx`, so that name may work only thanks to another."""
        source = self._source
        return self._others_need_nnx or any(
            root_name(node) not in self._dropped
            and "flax.nnx" in source.paths(node)
            and not any(getattr(b.node, "name", "") == "flax.nnx" for b in source.imports(node))
            for node in source.attributes("nnx")
        )


@remembered
def _names_of(source: Source, module: str) -> list[str]:
    """Those under which some scope imports it."""
    names = sorted(set(map(bound_name, source.unordered(ast.alias))))
    return [name for name in names if module in _paths(source, name)]


def _paths(source: Source, name: str) -> set[str]:
    return {b.path for symbol in source.scopes.symbols(name).values() for b in symbol.bindings}


@remembered
def _is_free(source: Source, name: str, module: str, is_reserved: bool) -> bool:
    paths = _paths(source, name)
    # A name that is read but never bound comes from a star import or a magic.
    return paths == {module} if paths else not (is_reserved or source.names(name))


def _top_statement(source: Source, node: ast.AST) -> ast.stmt:
    return source.statement([node, *source.ancestors(node)][-2])


@remembered
def _top_imports(source: Source) -> list[ast.stmt]:
    """The first top-level import from Flax, and then the first of any kind."""
    imports = [s for s in source.module.body if isinstance(s, Import)]
    imports = [s for s in imports if getattr(s, "module", None) != "__future__"]
    of_flax = [s for s in imports if any(_module(s, a).startswith("flax") for a in s.names)]
    return [*of_flax[:1], *imports[:1]]


def _module(statement: Import, alias: ast.alias) -> str:
    """The dotted name that the alias loads, or takes from a module."""
    if isinstance(statement, ast.Import):
        return alias.name
    return f"{'.' * statement.level}{statement.module}.{alias.name}"


def _imported_as(alias: ast.alias) -> str:
    return alias.asname or alias.name


@remembered
def _uses(source: Source, symbol: Symbol) -> dict[str, list[ast.Name]]:
    """By `_imported_as`. `flax.nnx.jit` is a use of `import flax.nnx`, not of `import flax.io`."""
    names = {_imported_as(b.node) for b in symbol.bindings if isinstance(b.node, ast.alias)}
    found = defaultdict(list)
    for read in source.scopes.reads(symbol):
        matching, dotted = names, read.id
        for around in source.ancestors(read):
            dotted += f".{getattr(around, 'attr', '')}"
            if not (closer := {name for name in matching if f"{name}.".startswith(f"{dotted}.")}):
                break
            matching = closer
        for name in matching:
            found[name].append(read)
    return found


def _loads_nnx(source: Source, alias: ast.alias) -> bool:
    statement = source.parent(alias)
    assert isinstance(statement, Import)
    return f"{_module(statement, alias)}.".startswith("flax.nnx.")


@remembered
def _is_quoted(source: Source, name: str) -> bool:
    """Whether `__all__` or a type in quotes may name it."""
    word = re.compile(rf"(?<![\w.]){name}\b")
    for node in source.unordered(ast.Constant):
        if not isinstance(node.value, str) or name not in node.value or not word.search(node.value):
            continue
        heads = (getattr(n, "func", getattr(n, "value", None)) for n in source.ancestors(node))
        paths = (path for head in heads if head for path in source.paths(head))
        is_type = any(path.startswith(("typing.", "typing_extensions.")) for path in paths)
        is_exported = node.value == name and bool(source.names("__all__"))
        if is_exported or is_type or inference.is_annotation(source, node):
            return True
    return False
