"""Follow a name across the program's files: to what it stands for, and to all of its uses."""

import ast
from collections.abc import Iterator

from compat._tools.api_names import VALUE_NAMES
from compat._tools.syntax import inference
from compat._tools.syntax.inference import is_target
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code.project import Declined, Project

Binder = ast.FunctionDef | ast.ClassDef | ast.Name | ast.Attribute


def module_name(file: str) -> str:
    """The last part of it."""
    *_, folder, name = ["", *file.removesuffix(".py").split("/")]
    return folder if name == "__init__" else name


def origin(project: Project, node: ast.AST) -> Symbol | None:
    """Where a name, or a module's attribute, is bound other than by an import."""
    if not isinstance(node, ast.Name | ast.Attribute):
        return None
    source = project.source_of(node)
    if isinstance(node, ast.Attribute):
        imports = source.imports(node)
        path = getattr(node.value, "attr", None) or "".join(b.imported for b in imports[:1])
        return _exported(project, path.rpartition(".")[2], node.attr) if imports else None
    return _beyond_imports(project, source, source.symbol(node), node.id)


def _beyond_imports(
    project: Project, source: Source, symbol: Symbol | None, name: str, depth: int = 0
) -> Symbol | None:
    if symbol and not all(isinstance(binding.node, ast.alias) for binding in symbol.bindings):
        return symbol
    stars = [alias for alias in source.unordered(ast.alias) if alias.name == "*"]
    for alias in [binding.node for binding in symbol.bindings] if symbol else stars:
        statement = source.parent(alias)
        if isinstance(statement, ast.ImportFrom) and isinstance(alias, ast.alias):
            package = ["", *project.file_of(alias).split("/")][-2]
            module = (statement.module or package).rpartition(".")[2]
            wanted = name if alias.name == "*" else alias.name
            if found := _exported(project, module, wanted, depth + 1):
                return found
    return None


def _exported(project: Project, module: str, name: str, depth: int = 0) -> Symbol | None:
    if depth > len(project.contents) + len(project.outsiders):  # The imports go in a circle.
        return None
    own, others = (
        [it for it in files if module_name(it) == module]
        for files in (project.contents, project.outsiders)
    )
    sources = map(project.source, own or others)
    found = {
        _beyond_imports(project, source, source.scopes.look_up(name, source.module), name, depth)
        for source in sources
    } - {None}
    if len(found) > 1:
        raise Declined(f"several modules called `{module}` have a `{name}`")
    return found.pop() if found else None


def members(project: Project, name: str) -> list[ast.FunctionDef | ast.Attribute]:
    """Each method of this name, and each assignment to such an attribute."""
    methods = [
        function
        for source in project.sources(name)
        for function in source.unordered(ast.FunctionDef)
        if function.name == name and isinstance(source.parent(function), ast.ClassDef)
    ]
    return [*methods, *filter(is_target, project.attributes(name))]


def binders(project: Project, node: ast.AST) -> list[ast.AST]:
    """Of a name. An attribute goes by its name, whatever has it."""
    if symbol := origin(project, node):
        return [binding.node for binding in symbol.bindings]
    if isinstance(node, ast.Attribute) and not project.source_of(node).imports(node):
        return list(members(project, node.attr))
    return []


def value_of(project: Project, node: ast.AST) -> ast.AST | None:
    """The one value, `def` or `class` that a name stands for."""
    match binders(project, node):
        case [ast.Name() | ast.Attribute() as target]:
            return inference.assigned_value(project.source_of(target), target)
        case [binder]:
            return binder
    return None


def reads(project: Project, symbol: Symbol) -> list[ast.expr]:
    """In all files, under any name. Raises Declined if some may be out of sight."""
    source = project.source_of(symbol.scope)
    found: list[ast.expr] = list(source.scopes.reads(symbol))
    if symbol.scope is not source.module:
        return found
    names = [symbol.name]
    for name in names:
        _refuse_hidden(project, name)
        for other in project.sources(name):
            aliases = (alias for alias in other.unordered(ast.alias) if alias.name == name)
            names += {alias.asname for alias in aliases if alias.asname} - set(names)
            nodes: list[ast.expr] = [*other.names(name), *other.attributes(name)]
            found += (
                n
                for n in nodes
                if n not in found and origin(project, n) is symbol and not _binds(n)
            )
    return found


def _binds(node: ast.expr) -> bool:
    """An assignment to a module's attribute counts as a use, which nobody can follow."""
    return isinstance(node, ast.Name) and is_target(node)


def uses_of(project: Project, binder: Binder) -> list[ast.expr]:
    """Of what is bound there. Raises Declined unless all are in sight."""
    source = project.source_of(binder)
    name = getattr(binder, "name", None) or inference.last_name(binder) or ""
    scope = source.scopes.scope(binder)
    if isinstance(binder, ast.Attribute) or isinstance(scope, ast.ClassDef):
        return list(_uses_of_member(project, binder, name))
    symbol = source.scopes.look_up(name, scope)
    if symbol is None or len(symbol.bindings) > 1:
        raise Declined(f"`{name}` is bound more than once")
    return reads(project, symbol)


def _uses_of_member(project: Project, binder: Binder, name: str) -> Iterator[ast.expr]:
    if members(project, name) != [binder] or name.startswith("__"):
        raise Declined(f"the uses of `{name}` cannot be told from the source")
    _refuse_hidden(project, name)
    for node in project.attributes(name):
        source, use = project.source_of(node), project.parent(node)
        is_variable = isinstance(use, ast.Subscript) or getattr(use, "attr", "") in VALUE_NAMES
        if node is binder or is_variable or source.imports(node):
            continue
        # Some library may have a method of this name. A run shows that.
        if inference.last_name(node.value) != "self" and not project.has_run(node):
            raise Declined(f"{project.quote(node)} never ran, and may be a use of it")
        yield node


def _refuse_hidden(project: Project, name: str) -> None:
    for source in project.sources(name):
        for text in source.unordered(ast.Constant):
            if text.value == name and _is_looked_up(source, text):
                raise Declined(f"{project.file_of(text)} names `{name}` in a string")


def _is_looked_up(source: Source, text: ast.Constant) -> bool:
    statement, call = source.statement(text), source.parent(text)
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    is_getattr = isinstance(call, ast.Call) and source.is_surely(call.func, "builtins.getattr")
    return is_getattr or "__all__" in map(inference.last_name, targets)
