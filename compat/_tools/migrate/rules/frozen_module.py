"""Report a transform whose module Flax freezes, and `compat` does not."""

import libcst as cst

from compat._tools.api_names import WRAPPING_TRANSFORMS
from compat._tools.findings.codes import STORED_TRANSFORM, STORED_TRANSFORM_FIX, Code
from compat._tools.migrate.editing.imports import root_name
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import changed_results
from compat._tools.syntax import inference
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import Source


def apply(rewrite: Rewrite) -> None:
    changed_results.apply(rewrite, Code.FROZEN_MODULE)
    for site in filter(rewrite.is_moved, rewrite.sites):
        has_run = rewrite.evidence and rewrite.evidence.transform_runs(site)
        if not has_run and _may_store_layer(rewrite.source, site):
            rewrite.note(site.node, Code.FROZEN_MODULE, STORED_TRANSFORM, STORED_TRANSFORM_FIX)


def _may_store_layer(source: Source, site: SourceSite) -> bool:
    call = site.call if site.name in WRAPPING_TRANSFORMS else None
    if call and (site.form is Form.PARTIAL or not inference.positional(call.args)):
        call = inference.call_of(source, call)  # `remat(policy=...)(layer)`
    if call is None or not (functions := inference.positional(call.args)):
        return False
    is_stored = any(_is_stored(source, use) for use in _uses(source, call))
    return is_stored and not _is_plain_function(source, functions[0])


def _uses(source: Source, call: cst.Call) -> list[cst.CSTNode]:
    """The call itself, or the other places that read the name that it is given."""
    target = inference.assigned_target(source, call)
    if not isinstance(target, cst.Name):
        return [call]
    reads = (access.node for access in source.scope(target).accesses[target.value])
    return [read for read in reads if call not in source.ancestors(read)]


def _is_stored(source: Source, value: cst.CSTNode) -> bool:
    """Whether a module's constructor keeps or is given it, or it is assigned into a module."""
    if inference.call_of(source, value):
        return False
    for holder in source.ancestors(value):
        match holder:
            case cst.FunctionDef(cst.Name(name)):
                return name == "__init__" and _is_in_module_class(source, holder)
            case cst.Call() if inference.is_instance(source, holder, inference.MODULE_CLASSES):
                return True
            case (
                cst.Assign(targets=[cst.AssignTarget(target=place), *_])
                | cst.AnnAssign(target=place)
                | cst.Call(cst.Attribute(place, cst.Name("append" | "extend" | "insert")))
            ) if _is_module_attribute(source, place):
                return True
    return False


def _is_in_module_class(source: Source, node: cst.CSTNode) -> bool:
    owner = source.enclosing(node, cst.ClassDef)
    return inference.is_subclass(source, owner, inference.MODULE_CLASSES)


def _is_module_attribute(source: Source, place: cst.CSTNode) -> bool:
    while isinstance(place, cst.Subscript):
        place = place.value
    if not isinstance(place, cst.Attribute):
        return False
    if inference.last_name(root := root_name(place)) == "self":
        return _is_in_module_class(source, root)
    return inference.is_instance(source, root, inference.MODULE_CLASSES)


def _is_plain_function(source: Source, node: cst.CSTNode) -> bool:
    """Whether the source proves that no module comes with it."""
    match node:
        case cst.Attribute(cst.Name("self"), cst.Name(name)):
            owner = source.enclosing(node, cst.ClassDef)
            values = [
                value
                for cls, attribute in inference.self_attributes(source)
                if cls is owner and attribute.attr.value == name
                if (value := inference.assigned_value(source, attribute))
            ]
            return bool(values) and all(_names_function(source, value) for value in values)
        case cst.Call(function, arguments) if source.paths(function) == {"functools.partial"}:
            return all(_is_plain_function(source, f) for f in inference.positional(arguments[:1]))
    return _names_function(source, node)


def _names_function(source: Source, node: cst.CSTNode) -> bool:
    if any(source.paths(node)):  # It is imported.
        return True
    return isinstance(inference.definition(source, node) or node, cst.FunctionDef | cst.Lambda)
