"""A backward rule takes the result's cotangent, as in JAX, and no longer a pair."""

import ast
import functools
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import insertion
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.upgrade.code import calls, names, statements
from compat._tools.upgrade.code.calls import Function
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.conversions.proposal import Proposal, sites_with
from compat._tools.upgrade.pins import leave_legacy_mode

_UPDATES = "updates_g"
"""The keyword under which a rule can ask for the first of the pair."""


def propose(project: Project) -> Iterator[Proposal]:
    for mark, name, _ in sites_with(project, Code.LEGACY_CUSTOM_VJP):
        outcome = f"the backward rule of `{name}` has JAX's signature"
        yield Proposal(mark, Code.LEGACY_CUSTOM_VJP, outcome, functools.partial(_convert, mark))


def _convert(mark: Mark, project: Project) -> Project:
    site, editor = project.site_at(mark), Editor(project)
    if site is None:
        raise Declined("the call is not in sight")
    source = editor.source(site.node)
    applied = site.call and (inference.call_of(source, site.call) or site.call)
    binder = site.decorated or (applied and inference.assigned_target(source, applied))
    rule = _rule(project, binder)
    pair = parameters(rule)[-1]
    source = editor.source(rule)
    symbol = source.scopes.look_up(pair.arg, rule)
    if symbol is None or len(symbol.bindings) > 1 or rule.args.kwonlyargs or rule.args.kwarg:
        raise Declined("the rule does not plainly take its cotangents apart")
    reads = source.scopes.reads(symbol)
    firsts = [_take_second(editor, pair, read, len(reads) == 1) for read in reads]
    if any(firsts):
        editor.add(pair, [insertion(source.span(pair).end, f", {_UPDATES}")])
    leave_legacy_mode(editor, site)
    return editor.done()


def _rule(project: Project, binder: ast.AST | None) -> Function:
    given = [
        Arguments.of(call).get(1, "bwd")
        for source in project.sources("defvjp")
        for call in inference.calls_named(source, "defvjp")
        if isinstance(call.func, ast.Attribute)
        and binder in names.binders(project, call.func.value)
    ]
    rule = calls.definition(project, given[0]) if len(given) == 1 else None
    if not isinstance(rule, Function) or not parameters(rule):
        raise Declined("its backward rule is not in sight")
    if isinstance(rule, ast.FunctionDef) and len(names.uses_of(project, rule)) > 1:
        raise Declined(f"`{rule.name}` has other uses")
    return rule


def _take_second(editor: Editor, pair: ast.arg, read: ast.Name, is_only_use: bool) -> bool:
    """Edits one use of the pair. Gives whether that needs its first item."""
    source = editor.source(read)
    match use := source.parent(read):
        case ast.Subscript(_, index) if ast.unparse(index) in ("1", "-1"):
            editor.unwrap(use, read)
            return False
        case ast.Subscript(_, ast.Constant(0)):
            editor.replace(use, _UPDATES)
            return True
        case ast.Assign([ast.Tuple([first, second])]) if not isinstance(first, ast.Starred):
            symbols = filter(None, map(source.symbol, statements.names_in(first)))
            needs_first = any(map(source.scopes.reads, symbols))
            lines = [f"{editor.text(first)} = {_UPDATES}"] * (
                needs_first and editor.text(first) != _UPDATES
            )
            if isinstance(second, ast.Name) and is_only_use:
                editor.replace(pair, second.id)
            else:
                lines.append(f"{editor.text(second)} = {read.id}")
            editor.remove(use, instead=lines)
            return needs_first
    raise Declined("the rule does not plainly take its cotangents apart")
