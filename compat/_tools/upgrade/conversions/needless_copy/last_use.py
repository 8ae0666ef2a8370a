"""Whether a node's Variables belong to one function alone, which does not come back to them."""

import ast

from compat._tools.syntax import inference
from compat._tools.upgrade.code import calls, names
from compat._tools.upgrade.code.project import Project
from compat._tools.upgrade.conversions.needless_copy import effects


def is_last_use(project: Project, node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return all(is_last_use(project, item) for item in node.elts)
    if not isinstance(node, ast.Name):
        return effects.is_fresh(project, node)
    source = project.source_of(node)
    symbol = source.symbol(node)
    if symbol is None or symbol.scope is not source.scopes.scope(node):
        return False
    earlier = [it.node for it in symbol.bindings if it.since <= (node.lineno, node.col_offset)]
    again = [source.statement(it.node) for it in symbol.bindings if it.node not in earlier]
    for read in names.reads(project, symbol):
        if read not in source or source.scopes.scope(read) is not symbol.scope:
            return False
        if source.span(read) < source.span(node) and not _gets_no_other_name(project, read):
            return False
        is_of_another = any(
            source.surely_precedes(it, read) and not source.is_within(read, it) for it in again
        )
        if source.span(read) > source.span(node) and not is_of_another:
            return False
    if not inference.is_in_loop(source, node):
        return all(_is_own(project, binder) for binder in earlier)
    block = source.block(source.statement(node))
    is_new_each_time = any(source.block(source.statement(it)) is block for it in earlier)
    return is_new_each_time and all(_is_own(project, it.node) for it in symbol.bindings)


def _gets_no_other_name(project: Project, read: ast.expr) -> bool:
    source, node = project.source_of(read), project.parent(read)
    inner: ast.AST = read
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Tuple | ast.keyword):
        inner, node = node, source.parent(node)
    if not isinstance(node, ast.Call):
        return False
    is_transformed = calls.application(source, inference.resolved(source, node.func)) is not None
    return node.func is inner or is_transformed or effects.consumes(project, node)


def _is_own(project: Project, binder: ast.AST) -> bool:
    if isinstance(binder, ast.arg):
        return effects.is_compiled_by_jax(project, project.parent(project.parent(binder)))
    match project.source_of(binder).statement(binder):
        case ast.Assign([_], value):
            return effects.is_fresh(project, value)
    return False
