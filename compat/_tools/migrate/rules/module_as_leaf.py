"""A module as a leaf. That fails where the source shows a mapped function using it as a module."""

import libcst as cst

from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import _audited
from compat._tools.syntax import inference
from compat._tools.syntax.source import Source

_LEAF_PARAMETER = {"map": 0, "map_with_path": 1, "reduce": 1}
_GUARDS = (cst.If, cst.IfExp, cst.BooleanOperation, cst.Try, cst.Match)


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    for hazard in _audited.audited(rewrite, Code.MODULE_AS_LEAF):
        calls = (c for c in source.nodes(cst.Call) if source.span(c).start.line == hazard.line)
        fails = any(_needs_module(source, call) for call in calls)
        _audited.note(rewrite, hazard, Code.MODULE_AS_LEAF, Severity.WILL_FAIL if fails else None)


def _needs_module(source: Source, call: cst.Call) -> bool:
    """Whether the function always calls its leaf, or reads an attribute of it."""
    paths = [path for path in source.paths(call.func) if path.startswith("jax.tree")]
    index = (
        _LEAF_PARAMETER.get(paths[0].rpartition(".")[2].removeprefix("tree_")) if paths else None
    )
    if index is None or not (arguments := inference.positional(call.args)):
        return False
    function = inference.definition(source, arguments[0]) or arguments[0]
    leaf = [parameter.name.value for parameter in inference.parameters(function)[index : index + 1]]

    def is_inside(node: cst.CSTNode) -> bool:
        return function in source.ancestors(node)

    if any(is_inside(node) for guard in _GUARDS for node in source.nodes(guard)):
        return False
    used = [call.func for call in source.nodes(cst.Call)]
    used += [attribute.value for attribute in source.nodes(cst.Attribute)]
    return any(isinstance(n, cst.Name) and n.value in leaf and is_inside(n) for n in used)
