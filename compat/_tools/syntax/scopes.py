"""Fill LibCST's scopes with a module's bindings and reads, as its `ScopeProvider` would.

That provider builds every node anew in each of two passes, at six times the cost of parsing.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node
from libcst.metadata.scope_provider import AnnotationScope

from compat._tools.syntax.tree import children

_TYPING = ("typing", "typing_extensions")
_NAMELESS = {cst.Comma, cst.EmptyLine, cst.SimpleWhitespace, cst.TrailingWhitespace}
"""The commonest nodes that hold no name. Skipping them only saves time."""
_Comprehension = cst.ListComp | cst.SetComp | cst.DictComp | cst.GeneratorExp


class Scopes:
    """Its dictionaries go by the `id` of a node."""

    def __init__(self, module: cst.Module) -> None:
        walk = _Walk(module)
        self.entered = walk.entered
        """The scope of each node that may be in another than its parent."""
        self.accesses: dict[int, metadata.Access] = {}
        alike = defaultdict(list)
        for access, name, attribute, string in walk.reads:
            if attribute and name in walk.packages:
                name, access.node = _imported_prefix(attribute, access.scope) or (name, access.node)
            access.node = string or access.node
            access.record_assignments(name)
            access.scope.record_access(name, access)
            alike[access.scope, name].append(access)
            self.accesses[id(access.node)] = access
        for (scope, name), accesses in alike.items():
            group = set(accesses)
            for binding in scope[name]:
                binding.record_accesses(group)

    def break_cycles(self) -> None:
        """They hold the whole tree, which the garbage collector is slow to search."""
        for scope in set(self.entered.values()):
            for part in (*scope.assignments, scope):
                vars(part).clear()


def _imported_prefix(node: cst.CSTNode, scope: metadata.Scope) -> tuple[str, cst.Attribute] | None:
    """After `import a.b`, `a.b.c` reads a binding with the name `a.b`."""
    prefixes = []
    while isinstance(node, cst.Attribute):
        prefixes.append(node)
        node = node.value
    named = ((get_full_name_for_node(prefix) or "", prefix) for prefix in prefixes)
    return next((n for n in named if n[0] in scope), None) if isinstance(node, cst.Name) else None


class _Walk:
    """Binds names as it meets them. Reads wait, since a function sees later bindings too."""

    def __init__(self, module: cst.Module) -> None:
        self.entered: dict[int, metadata.Scope] = {}
        self.reads: list[
            tuple[metadata.Access, str, cst.Attribute | None, cst.BaseString | None]
        ] = []
        """Each with its name, and the outermost attribute and quoted type that it is part of."""
        self.packages: set[str] = set()
        """`a` for `import a.b`."""
        self._scope: metadata.Scope = metadata.GlobalScope()
        self._from_typing = set(_TYPING)
        self._attribute: cst.Attribute | None = None
        self._string: cst.BaseString | None = None
        self._in_annotation = self._in_hint = self._in_literal = False
        self._visit_in(self._scope, [module])

    def _visit(self, nodes: Iterable[cst.CSTNode | None]) -> None:
        for node in nodes:
            if handler := _HANDLERS.get(type(node)):
                handler(self, node)
            elif node and type(node) not in _NAMELESS:
                self._visit(children(node))

    def _visit_in(self, scope: metadata.Scope, nodes: Sequence[cst.CSTNode | None]) -> None:
        self.entered.update((id(node), scope) for node in nodes if node)
        with self._inside(scope):
            self._visit(nodes)

    @contextlib.contextmanager
    def _inside(self, scope: metadata.Scope) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        yield
        self._scope = outer

    def _store(self, target: cst.CSTNode) -> None:
        if isinstance(target, cst.Name) and not self._string:
            self._scope.record_assignment(target.value, target)
        elif isinstance(target, cst.Tuple | cst.List):
            for element in target.elements:
                self._store(element.value)
        else:
            self._visit([target])

    def _commit(self) -> None:
        """Reads in this scope see what it has bound so far only from here on."""
        self._scope._assignment_count += 1

    def name(self, node: cst.Name) -> None:
        access = metadata.Access(node, self._scope, self._in_annotation, self._in_hint)
        self.reads.append((access, node.value, self._attribute, self._string))

    def attribute(self, node: cst.Attribute) -> None:
        outer = self._attribute
        self._attribute = outer or node
        self._visit([node.value])
        self._attribute = outer

    def argument(self, node: cst.Arg) -> None:
        self._visit([node.value])

    def call(self, node: cst.Call) -> None:
        outer = self._attribute, self._in_hint
        self._attribute, self._in_hint = None, False
        self._visit([node.func])
        names, arguments = self._typing_names(node.func), node.args
        if "typing.NewType" in names or "typing.TypeVar" in names:
            self._in_hint, arguments = True, arguments[1:]
        elif "typing.cast" in names:
            self._in_hint = True
            self._visit(arguments[:1])
            self._in_hint, arguments = False, arguments[1:]
        self._visit(arguments)
        self._attribute, self._in_hint = outer

    def subscript(self, node: cst.Subscript) -> None:
        outer = self._in_hint, self._in_literal
        names = self._typing_names(node.value) if isinstance(node.value, cst.Name) else []
        self._in_hint = bool(names)
        self._in_literal |= any(name.partition(".")[2] == "Literal" for name in names)
        self._visit([node.value, *node.slice])
        self._in_hint, self._in_literal = outer

    def _typing_names(self, node: cst.CSTNode) -> list[str]:
        written = get_full_name_for_node(node) or ""
        if written.partition(".")[0] not in self._from_typing:
            return []
        names = (found.name for found in self._scope.get_qualified_names_for(written))
        return [name for name in names if "." in name and name.partition(".")[0] in _TYPING]

    def annotation(self, node: cst.Annotation) -> None:
        outer, self._in_annotation = self._in_annotation, True
        self._visit([node.annotation])
        self._in_annotation = outer

    def string(self, node: cst.SimpleString | cst.ConcatenatedString) -> None:
        is_type = (self._in_annotation or self._in_hint) and not self._in_literal
        if is_type and (code := node.evaluated_value):
            outer = self._string
            self._string = outer or node
            with contextlib.suppress(cst.ParserSyntaxError):
                self._visit([cst.parse_module(code)])
            self._string = outer
        elif isinstance(node, cst.ConcatenatedString):
            self._visit([node.left, node.right])

    def assign(self, node: cst.Assign) -> None:
        for target in node.targets:
            self._store(target.target)
        self._visit([node.value])
        self._commit()

    def targeted(self, node: cst.AnnAssign | cst.AugAssign | cst.NamedExpr | cst.CompFor) -> None:
        self._store(node.target)
        self._visit(child for child in children(node) if child is not node.target)
        self._commit()

    def as_name(self, node: cst.AsName) -> None:
        self._store(node.name)
        self._commit()

    def loop(self, node: cst.For) -> None:
        self._store(node.target)
        self._commit()
        self._visit([node.iter, node.body, node.orelse])

    def comprehension(self, node: _Comprehension) -> None:
        loop, scope = node.for_in, metadata.ComprehensionScope(self._scope, node)
        self._visit([loop.iter])
        self.entered[id(loop.target)] = scope
        with self._inside(scope):
            self._store(loop.target)
            self._commit()
        results = [node.key, node.value] if isinstance(node, cst.DictComp) else [node.elt]
        self._visit_in(scope, [*loop.ifs, loop.inner_for_in, *results])

    def imports(self, node: cst.Import | cst.ImportFrom) -> None:
        module = getattr(node, "module", None)
        for alias in () if isinstance(node.names, cst.ImportStar) else node.names:
            bound = alias.asname.name if alias.asname else alias.name
            parts = (alias.evaluated_alias or alias.evaluated_name).split(".")
            for length in range(len(parts), 0, -1):
                self._scope.record_import_assignment(".".join(parts[:length]), node, bound)
            if len(parts) > 1:
                self.packages.add(parts[0])
            if (get_full_name_for_node(module or alias.name) or "").partition(".")[0] in _TYPING:
                self._from_typing.add(parts[0])
        self._commit()

    def declaration(self, node: cst.Global | cst.Nonlocal) -> None:
        for item in node.names:
            if isinstance(node, cst.Global):
                self._scope.record_global_overwrite(item.name.value)
            elif not isinstance(self._scope, metadata.GlobalScope):  # Python refuses that later
                self._scope.record_nonlocal_overwrite(item.name.value)
        self._commit()

    def function(self, node: cst.FunctionDef) -> None:
        around = self._define(node)
        scope = metadata.FunctionScope(around, node, node.name.value)
        self._visit_in(scope, [node.params, node.body])
        self._visit_in(around, [*node.decorators, node.returns])
        self._commit()

    def anonymous_function(self, node: cst.Lambda) -> None:
        self._visit_in(metadata.FunctionScope(self._scope, node), [node.params, node.body])

    def parameters(self, node: cst.Parameters) -> None:
        for parameter in children(node):
            if isinstance(parameter, cst.Param):
                self._scope.record_assignment(parameter.name.value, parameter)
                self._visit_in(self._scope.parent, [parameter.default, parameter.annotation])
        self._commit()

    def class_definition(self, node: cst.ClassDef) -> None:
        around = self._define(node)
        self._visit(node.decorators)
        self._visit_in(around, [*node.bases, *node.keywords])
        self._visit_in(metadata.ClassScope(around, node, node.name.value), node.body.body)
        self._commit()

    def type_alias(self, node: cst.TypeAlias) -> None:
        self._visit_in(self._define(node), [node.value])
        self._commit()

    def _define(self, node: cst.FunctionDef | cst.ClassDef | cst.TypeAlias) -> metadata.Scope:
        """Returns the scope in which the node's type parameters are visible."""
        self._scope.record_assignment(node.name.value, node)
        if not node.type_parameters and not isinstance(node, cst.TypeAlias):
            return self._scope
        scope = AnnotationScope(self._scope, node)
        self._visit_in(scope, [node.type_parameters])
        return scope

    def type_variable(self, node: cst.TypeVar | cst.TypeVarTuple | cst.ParamSpec) -> None:
        self._scope.record_assignment(node.name.value, node)
        self._visit([getattr(node, "bound", None)])
        self._commit()


_HANDLERS: dict[type, Callable[[_Walk, Any], None]] = {
    node_type: handler
    for handler, *node_types in (
        (_Walk.name, cst.Name),
        (_Walk.attribute, cst.Attribute),
        (_Walk.argument, cst.Arg),
        (_Walk.call, cst.Call),
        (_Walk.subscript, cst.Subscript),
        (_Walk.annotation, cst.Annotation),
        (_Walk.string, cst.SimpleString, cst.ConcatenatedString),
        (_Walk.assign, cst.Assign),
        (_Walk.targeted, cst.AnnAssign, cst.AugAssign, cst.NamedExpr, cst.CompFor),
        (_Walk.as_name, cst.AsName),
        (_Walk.loop, cst.For),
        (_Walk.comprehension, cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp),
        (_Walk.imports, cst.Import, cst.ImportFrom),
        (_Walk.declaration, cst.Global, cst.Nonlocal),
        (_Walk.function, cst.FunctionDef),
        (_Walk.anonymous_function, cst.Lambda),
        (_Walk.parameters, cst.Parameters),
        (_Walk.class_definition, cst.ClassDef),
        (_Walk.type_alias, cst.TypeAlias),
        (_Walk.type_variable, cst.TypeVar, cst.TypeVarTuple, cst.ParamSpec),
    )
    for node_type in node_types
}
