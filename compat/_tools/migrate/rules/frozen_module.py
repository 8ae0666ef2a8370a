"""Report a transform whose module Flax freezes, and `compat` does not."""

import ast

from compat._tools.api_names import WRAPPING_TRANSFORMS
from compat._tools.findings.codes import STORED_TRANSFORM, STORED_TRANSFORM_FIX, Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import note_changed_results
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import MODULE_CLASSES, last_name
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source, remembered, root_name


def apply(rewrite: Rewrite) -> None:
    note_changed_results(rewrite, Code.FROZEN_MODULE)
    for site in filter(rewrite.is_moved, rewrite.sites):
        has_run = rewrite.evidence and rewrite.evidence.transform_runs(site)
        if not has_run and _may_store_layer(rewrite.source, site):
            rewrite.note(site.node, Code.FROZEN_MODULE, STORED_TRANSFORM, STORED_TRANSFORM_FIX)


def _may_store_layer(source: Source, site: SourceSite) -> bool:
    call = site.call if site.name in WRAPPING_TRANSFORMS else None
    if call and (site.form is Form.PARTIAL or not Arguments.of(call).positional):
        call = inference.call_of(source, call)  # `remat(policy=...)(layer)`
    if call is None or not (function := Arguments.of(call).get(0)):
        return False
    if symbol := source.symbol(inference.assigned_target(source, call)):
        is_stored = any(not source.is_within(read, call) for read in _stored_reads(source, symbol))
    else:
        is_stored = _is_stored(source, call)
    return is_stored and not _is_plain_function(source, function)


@remembered
def _stored_reads(source: Source, symbol: Symbol) -> list[ast.Name]:
    reads = (
        read for read in source.scopes.reads(symbol) if source.scopes.scope(read) is symbol.scope
    )
    return [read for read in reads if _is_stored(source, read)]


def _is_stored(source: Source, value: ast.AST) -> bool:
    """Whether a module's constructor keeps or is given it, or it is assigned into a module."""
    if inference.call_of(source, value):
        return False
    for holder in source.ancestors(value):
        match holder:
            case ast.FunctionDef(name):
                return name == "__init__" and inference.is_in_class(source, holder, MODULE_CLASSES)
            case ast.Call() if inference.is_instance(source, holder, MODULE_CLASSES):
                return True
            case (
                ast.Assign([target, *_])
                | ast.AnnAssign(target)
                | ast.Call(ast.Attribute(target, "append" | "extend" | "insert"))
            ) if _is_module_attribute(source, target):
                return True
    return False


def _is_module_attribute(source: Source, target: ast.expr) -> bool:
    while isinstance(target, ast.Subscript):
        target = target.value
    if not isinstance(target, ast.Attribute):
        return False
    if last_name(root := root_name(target)) == "self":
        return inference.is_in_class(source, root, MODULE_CLASSES)
    return inference.is_instance(source, root, MODULE_CLASSES)


def _is_plain_function(source: Source, node: ast.expr) -> bool:
    """Whether the source proves that no module comes with it."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            owner = source.enclosing(node, ast.ClassDef)
            return owner is not None and _holds_functions(source, owner, name)
        case ast.Call(function) if source.is_surely(function, "functools.partial"):
            bound = Arguments.of(node).get(0)
            return bound is None or _is_plain_function(source, bound)
    return inference.is_function(source, node)


@remembered
def _holds_functions(source: Source, owner: ast.ClassDef, name: str) -> bool:
    uses = inference.self_attributes(source).get((owner, name), [])
    values = [value for use in uses if (value := inference.assigned_value(source, use))]
    return bool(values) and all(inference.is_function(source, value) for value in values)
