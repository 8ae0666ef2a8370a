"""`compat.old_sharding(x)` is `x.sharding` again where `x` never was a Variable."""

import ast
import functools
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.syntax import inference
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Mark, Project
from compat._tools.upgrade.conversions.proposal import Proposal


def propose(project: Project) -> Iterator[Proposal]:
    if marks := [
        project.mark(call.func) for call in _calls(project) if _is_needless(project, call)
    ]:
        outcome = "`.sharding` of a plain array needs no shim"
        yield Proposal(
            marks[0],
            Code.EAGER_SHARDING,
            outcome,
            functools.partial(_convert, marks),
            is_optional=True,
            affects_pins=False,
        )


def _calls(project: Project) -> Iterator[ast.Call]:
    for node in project.references("old_sharding"):
        call = inference.call_of(project.source_of(node), node)
        if call and len(call.args) == 1:
            yield call


def _is_needless(project: Project, call: ast.Call) -> bool:
    """All of its function must have run, and each line that names that function."""
    if project.has_within(call, project.audited.variable_shardings):
        return False
    function = project.source_of(call).enclosing(call, ast.FunctionDef)
    if function is None:
        return project.has_run(call)
    return all(map(project.has_run, (function, *project.mentions(function.name))))


def _convert(marks: list[Mark], project: Project) -> Project:
    editor = Editor(project)
    for call in _calls(project):
        if project.has_within(call.func, marks):
            is_primary = isinstance(
                call.args[0], ast.Name | ast.Attribute | ast.Subscript | ast.Call
            )
            is_bare = is_primary or editor.text(call.args[0]).startswith("(")
            editor.unwrap(
                call, call.args[0], "" if is_bare else "(", ".sharding" if is_bare else ").sharding"
            )
            editor.drop(call.func)
    return editor.done()
