"""Add the imports that rewrites need, and prune those that they leave unused."""

import itertools
from collections.abc import Iterator

import libcst as cst
from libcst import metadata

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.source import (
    Position,
    Source,
    Span,
    bound_name,
    import_aliases,
    imported_path,
)

_Import = cst.Import | cst.ImportFrom

# For each module that rewrites refer to: its import, its name, and its name if that one is taken.
_MODULES = {
    "compat": ("import compat", "compat", "nnx_compat"),
    "functools": ("import functools", "functools", "std_functools"),
    "flax.nnx": ("from flax import nnx", "nnx", "flax_nnx"),
}


def root_name(node: cst.CSTNode) -> cst.CSTNode:
    while isinstance(node, cst.Attribute):
        node = node.value
    return node


class Imports:
    """The changes to one module's imports."""

    def __init__(
        self, source: Source, used_elsewhere: set[str], reserved: set[str], others_need_nnx: bool
    ) -> None:
        self._others_need_nnx = others_need_nnx
        self._source = source
        self._used_elsewhere, self._reserved = used_elsewhere, reserved
        self._bindings: dict[str, list[metadata.BaseAssignment]] = {}
        for binding in (b for scope in source.scopes for b in scope.assignments):
            self._bindings.setdefault(binding.name.partition(".")[0], []).append(binding)
        self._imports = [
            binding
            for _, bindings in sorted(self._bindings.items())
            for binding in bindings
            if isinstance(binding, metadata.ImportAssignment)
        ]
        self._added: dict[cst.CSTNode, dict[str, None]] = {}
        self._dropped: set[cst.CSTNode] = set()
        self._needed: set[str] = set()

    def spell(self, module: str, beside: cst.CSTNode) -> str:
        """A name for `module` that holds wherever the imported name `beside` does.

        If `beside` is no imported name, the name holds in the whole module.
        """
        anchors = self._anchors(beside)
        for binding in self._imports:
            if self._serves(binding, module, beside, anchors):
                self._needed.add(binding.name)
                return binding.name
        statement, usual, spare = _MODULES[module]
        names = itertools.chain([usual, spare], (f"{spare}{n}" for n in itertools.count(2)))
        name = next(name for name in names if self._is_free(name, module))
        for anchor in anchors:
            line = statement if name == usual else f"{statement} as {name}"
            self._added.setdefault(anchor, {})[line] = None
        return name

    def drop(self, reference: cst.CSTNode) -> None:
        """Note that a rewrite removes this use of an imported name."""
        self._dropped.add(root_name(reference))

    def edits(self, *, may_prune: bool, ignored_lines: set[int]) -> Iterator[Edit]:
        added = self._without_repeats()
        for node in self._source.nodes(cst.Import) + self._source.nodes(cst.ImportFrom):
            aliases = [] if isinstance(node.names, cst.ImportStar) else list(node.names)
            unused = [alias for alias in aliases if self._is_unused(alias)]
            if not may_prune or not unused:
                continue
            start, end = self._source.span(node)
            if ignored_lines.intersection(range(start.line, end.line + 1)):
                continue
            if unused == aliases:
                yield self._replace_statement(node, added.pop(node, []))
            else:
                yield from self._remove_aliases(aliases, unused)
        for anchor, statements in added.items():
            decorators = getattr(anchor, "decorators", ())
            start = self._source.span(decorators[0] if decorators else anchor).start
            yield insertion(start, self._separator(start).join([*statements, ""]))

    def _anchors(self, reference: cst.CSTNode) -> list[cst.CSTNode]:
        """The statements before which an import reaches as far as the one behind `reference`."""
        anchors = []
        for binding in self._source.bindings(reference):
            if isinstance(binding, metadata.ImportAssignment):
                is_global = self._source.scope(binding.node) is not binding.scope
                anchors.append(self._top_statement(binding.node) if is_global else binding.node)
        return anchors or [self._module_anchor(reference)]

    def _top_statement(self, node: cst.CSTNode) -> cst.CSTNode:
        return list(self._source.ancestors(node))[-2]

    def _module_anchor(self, node: cst.CSTNode) -> cst.CSTNode:
        """A top-level import before `node`, Flax's if there is one, or else its own statement."""
        imports = [
            (not path.startswith("flax"), self._source.span(binding.node), binding.node)
            for binding in self._imports
            if not (path := imported_path(binding)).startswith("__future__")
            and self._block(binding.node) is self._source.module
            and self._reaches(binding.node, node)
        ]
        return min(imports, key=lambda i: i[:2])[2] if imports else self._top_statement(node)

    def _block(self, statement: cst.CSTNode) -> cst.CSTNode:
        parent = self._source.parent(statement)
        is_line = isinstance(parent, cst.SimpleStatementLine)
        return self._source.parent(parent) if is_line else parent

    def _reaches(self, statement: cst.CSTNode, node: cst.CSTNode) -> bool:
        """Whether `statement` has surely run by the time that `node` does."""
        precedes = self._source.span(statement) < self._source.span(node)
        return precedes and self._block(statement) in self._source.ancestors(node)

    def _serves(
        self,
        binding: metadata.ImportAssignment,
        module: str,
        beside: cst.CSTNode,
        anchors: list[cst.CSTNode],
    ) -> bool:
        if imported_path(binding) != module:
            return False
        visible = self._source.scope(beside)[binding.name]
        if binding not in visible or any(imported_path(other) != module for other in visible):
            return False
        if self._reaches(binding.node, beside) or anchors == [binding.node]:
            return True
        # An import in the same block as the anchor, such as one `try`, runs whenever that does.
        precedes = self._source.span(binding.node) < self._source.span(beside)
        return precedes and {self._block(a) for a in anchors} == {self._block(binding.node)}

    def _is_free(self, name: str, module: str) -> bool:
        paths = {imported_path(b) for b in self._bindings.get(name, ())}
        # A name that is read but never bound comes from a star import or a magic.
        return paths == {module} if paths else not (name in self._reserved or self._is_read(name))

    def _is_read(self, name: str) -> bool:
        accesses = (access for scope in self._source.scopes for access in scope.accesses[name])
        return any(isinstance(access.node, cst.Name) for access in accesses)

    def _without_repeats(self) -> dict[cst.CSTNode, list[str]]:
        """The imports to add, less those that an earlier one in the same scope makes needless."""
        return {
            anchor: [
                statement
                for statement in sorted(
                    statements, key=lambda line: (line.startswith("from"), line)
                )
                if not any(
                    statement in others
                    and self._source.scope(other) is self._source.scope(anchor)
                    and self._reaches(other, anchor)
                    for other, others in self._added.items()
                )
            ]
            for anchor, statements in self._added.items()
        }

    def _is_unused(self, alias: cst.ImportAlias) -> bool:
        """Whether rewrites removed the last use. An import that was never used is not ours."""
        name = bound_name(alias)
        if name in self._needed | self._used_elsewhere or self._is_exported(alias):
            return False
        uses = {
            root_name(access.node)
            for binding in self._bindings.get(name, ())
            if alias in import_aliases(binding)
            for access in binding.references
        }
        return bool(uses) and uses <= self._dropped and not self._must_load_nnx(alias)

    def _must_load_nnx(self, alias: cst.ImportAlias) -> bool:
        """`import flax` does not load `flax.nnx`, so that name may work only thanks to `alias`."""
        bindings = (b for b in self._bindings[bound_name(alias)] if alias in import_aliases(b))
        paths = (alias.evaluated_name, *map(imported_path, bindings))
        if not any(f"{path}.".startswith("flax.nnx.") for path in paths):
            return False
        return self._others_need_nnx or any(
            root_name(node) not in self._dropped and self._assumes_nnx(node)
            for node in self._source.nodes(cst.Attribute)
            if node.attr.value == "nnx"
        )

    def _assumes_nnx(self, node: cst.Attribute) -> bool:
        names = (a.evaluated_name for b in self._source.bindings(node) for a in import_aliases(b))
        return "flax.nnx" in self._source.paths(node) and "flax.nnx" not in names

    def _is_exported(self, alias: cst.ImportAlias) -> bool:
        if alias.evaluated_alias == alias.evaluated_name:
            return True
        return "__all__" in self._bindings and any(
            string.raw_value == bound_name(alias) for string in self._source.nodes(cst.SimpleString)
        )

    def _separator(self, start: Position) -> str:
        before = self._source.lines[start.line - 1][: start.offset]
        return "; " if before.strip() else f"\n{before}"

    def _replace_statement(self, node: _Import, statements: list[str]) -> Edit:
        source, line = self._source, self._source.parent(node)
        start, end = span = source.span(node)
        comments = [comment.value for comment in source.comments_within(node)]
        separator = self._separator(start)
        kept = "".join(comment + separator for comment in comments if separator != "; ")
        if statements:
            return Edit(span, kept + separator.join(statements))
        assert isinstance(line, cst.SimpleStatementLine | cst.SimpleStatementSuite)
        if len(line.body) > 1 or self._may_empty_block(node):
            return Edit(span, kept + "pass")
        rest = source.lines[end.line - 1][end.offset :].lstrip("; \t")
        if kept or rest:
            whole = Span(start, Position(end.line, len(source.lines[end.line - 1])))
            return Edit(whole, (kept + rest).rstrip())
        return Edit(Span(Position(start.line, 0), Position(end.line + 1, 0)), "")

    def _may_empty_block(self, node: _Import) -> bool:
        block = self._block(node)
        if isinstance(block, cst.IndentedBlock):
            is_first = block.body[0] is self._source.parent(node)
            return is_first and all(
                isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], _Import)
                for line in block.body
            )
        return not isinstance(block, cst.Module)

    def _remove_aliases(
        self, aliases: list[cst.ImportAlias], unused: list[cst.ImportAlias]
    ) -> Iterator[Edit]:
        span, lines = self._source.span, self._source.lines
        last_kept = [alias for alias in aliases if alias not in unused][-1]
        tail = aliases[aliases.index(last_kept) + 1 :]
        # In parentheses, a comma may end the list. Without them it goes with the names after it.
        if getattr(self._source.parent(last_kept), "lpar", None):
            tail = [alias for alias in tail if span(alias).end.line == span(last_kept).end.line]
        if tail:
            yield Edit(Span(span(last_kept).end, span(tail[-1]).end), "")
        others = (alias for alias in unused if alias not in tail)
        for number, group in itertools.groupby(others, lambda alias: span(alias).start.line):
            line, removed = lines[number - 1], []
            for start, end in map(span, group):
                rest = lines[end.line - 1][end.offset :].lstrip().removeprefix(",").lstrip()
                removed.append(
                    Span(start, Position(end.line, len(lines[end.line - 1]) - len(rest)))
                )
            if sum(end.offset - start.offset for start, end in removed) == len(line.lstrip()):
                removed = [Span(Position(number, 0), Position(number + 1, 0))]
            yield from (Edit(part, "") for part in removed)
