"""A module as a leaf. That fails where the source shows a mapped function using it as a module."""

import ast

from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import hazards, note_hazard
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.syntax.source import Source

_LEAF_PARAMETER = {"map": 0, "map_with_path": 1, "reduce": 1}
_GUARDS = ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.Match


def apply(rewrite: Rewrite) -> None:
    source, found = rewrite.source, hazards(rewrite, Code.MODULE_AS_LEAF)
    lines = {hazard.line for hazard in found}
    calls = (call for call in source.unordered(ast.Call) if call.lineno in lines)
    failing = {call.lineno for call in calls if _needs_module(source, call)}
    for hazard in found:
        severity = Severity.WILL_FAIL if hazard.line in failing else None
        note_hazard(rewrite, hazard, Code.MODULE_AS_LEAF, severity)


def _needs_module(source: Source, call: ast.Call) -> bool:
    """Whether the function always calls its leaf, or reads an attribute of it."""
    paths = [path for path in source.paths(call.func) if path.startswith("jax.tree")]
    name = paths[0].rpartition(".")[2].removeprefix("tree_") if paths else ""
    if name not in _LEAF_PARAMETER or not (given := Arguments.of(call).get(0)):
        return False
    function, index = inference.resolved(source, given), _LEAF_PARAMETER[name]
    leaf = [parameter.arg for parameter in parameters(function)[index : index + 1]]
    inside = list(ast.walk(function))
    used = [node.func for node in inside if isinstance(node, ast.Call)]
    used += [node.value for node in inside if isinstance(node, ast.Attribute)]
    is_guarded = any(isinstance(node, _GUARDS) for node in inside)
    return not is_guarded and any(isinstance(node, ast.Name) and node.id in leaf for node in used)
