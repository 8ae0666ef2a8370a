"""Report a transform whose module Flax freezes, and `compat` does not."""

import libcst as cst

from compat._tools import inference
from compat._tools.api_names import WRAPPING_TRANSFORMS
from compat._tools.codes import STORED_TRANSFORM, STORED_TRANSFORM_FIX, Code
from compat._tools.migrate.imports import root_name
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import changed_results
from compat._tools.sites import Form, SourceSite
from compat._tools.source import Source


def apply(rewrite: Rewrite) -> None:
    changed_results.apply(rewrite, Code.FROZEN_MODULE)
    audited = {note.position for note in rewrite.notes if note.code == Code.FROZEN_MODULE.id}
    for site in filter(rewrite.is_moved, rewrite.sites):
        is_told = (site.line, site.column - 1) in audited
        if not is_told and _stores_layer(rewrite.source, site):
            rewrite.note(site.node, Code.FROZEN_MODULE, STORED_TRANSFORM, STORED_TRANSFORM_FIX)


def _stores_layer(source: Source, site: SourceSite) -> bool:
    call = site.call if site.name in WRAPPING_TRANSFORMS else None
    if call and (site.form is Form.PARTIAL or not inference.positional(call.args)):
        call = inference.call_of(source, call)  # `remat(policy=...)(layer)`
    if call is None or not (functions := inference.positional(call.args)):
        return False
    return _is_layer(source, functions[0]) and _is_stored(source, call)


def _is_layer(source: Source, node: cst.CSTNode | None) -> bool:
    """A method counts, and so does a class from another file that is given `rngs`."""
    if inference.is_instance(source, node, inference.MODULE_CLASSES):
        return True
    if isinstance(node, cst.Name):
        node = inference.definition(source, node)
    if isinstance(node, cst.Call):
        return any(inference.last_name(a.keyword or a.value) == "rngs" for a in node.args)
    if isinstance(node, cst.Subscript):
        return _is_layer(source, node.value)
    return isinstance(node, cst.Attribute) and _is_module(source, root_name(node))


def _is_module(source: Source, node: cst.CSTNode | None) -> bool:
    if isinstance(node, cst.Name) and node.value == "self":
        owner = source.enclosing(node, cst.ClassDef)
        return inference.is_subclass(source, owner, inference.MODULE_CLASSES)
    return inference.is_instance(source, node, inference.MODULE_CLASSES)


def _is_stored(source: Source, value: cst.CSTNode) -> bool:
    """Whether its statement puts it into a module, or gives it a name that another one does."""
    target = inference.assigned_target(source, value)
    if target and (binding := inference.sole_binding(source, target)):
        return any(_is_put_into_module(source, use.node) for use in binding.references)
    return _is_put_into_module(source, value)


def _is_put_into_module(source: Source, value: cst.CSTNode) -> bool:
    if inference.call_of(source, value):
        return False
    statements = (a for a in source.ancestors(value) if isinstance(a, cst.BaseSmallStatement))
    match next(statements, None):
        case (
            cst.Assign(targets=[cst.AssignTarget(target=place), *_])
            | cst.AnnAssign(target=place)
            | cst.AugAssign(target=place)
            | cst.Expr(cst.Call(cst.Attribute(place, cst.Name("append" | "extend" | "insert"))))
        ):
            while isinstance(place, cst.Subscript):
                place = place.value
            return isinstance(place, cst.Attribute) and _is_module(source, root_name(place))
    return False
