"""`split_rngs` and `fork_rngs` give a new node, which the code after them uses."""

import ast
import functools
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import Edit
from compat._tools.syntax import inference
from compat._tools.syntax.positions import Span
from compat._tools.upgrade.code import statements
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.conversions.proposal import Proposal, sites_with
from compat._tools.upgrade.pins import leave_legacy_mode


def propose(project: Project) -> Iterator[Proposal]:
    for mark, _, _ in sites_with(project, Code.IN_PLACE_RNG_SPLIT):
        outcome = "the split streams are a new object"
        yield Proposal(mark, Code.IN_PLACE_RNG_SPLIT, outcome, functools.partial(_convert, mark))


def _convert(mark: Mark, project: Project) -> Project:
    site, editor = project.site_at(mark), Editor(project)
    node = site and site.arguments.get(0)
    if not (site and site.call and node and statements.is_stable(node)):
        raise Declined("what is split has no name")
    source = editor.source(node)
    statement = source.statement(node)
    kind = "split" if site.name == "split_rngs" else "forked"
    name = editor.new_name(statement, f"{inference.last_name(node)}_{kind}")
    match statement:
        case ast.With([ast.withitem(call, None)], body) if call is site.call:
            start, end = source.span(statement).start, source.outer_span(call).end
            colon = source.next_token(end)
            editor.add(call, [Edit(Span(start, source.outer_span(call).start), f"{name} = ")])
            editor.add(call, [Edit(Span(end, colon.moved(1)), "")])
            editor.dedent(body, colon.line + 1, statement)
            _use_instead(editor, body, node, name)
        case ast.Assign([ast.Name() as backups], call) if call is site.call:
            restoring = _restoring(editor, statement, backups)
            block = source.block(statement)
            editor.replace(backups, name)
            _use_instead(
                editor, block[block.index(statement) + 1 : block.index(restoring)], node, name
            )
            editor.remove(restoring)
        case ast.Expr(call) if call is site.call and _is_only_name(editor, node, statement):
            editor.surround(call, f"{editor.text(node)} = ", "")
        case _:
            raise Declined("the streams stay split for others who may hold them")
    leave_legacy_mode(editor, site)
    return editor.done()


def _restoring(editor: Editor, statement: ast.stmt, backups: ast.Name) -> ast.stmt:
    source = editor.source(statement)
    block = source.block(statement)
    for later in block[block.index(statement) + 1 :]:
        match later:
            case ast.Expr(ast.Call(function, [given])) if statements.is_same(given, backups):
                if source.api_member(function) == "restore_rngs":
                    editor.drop(function)
                    return later
        if backups.id in (name.id for name in statements.names_in(later)):
            break
    raise Declined("the backups are not restored in the same block")


def _use_instead(editor: Editor, body: list[ast.stmt], node: ast.expr, name: str) -> None:
    """Only a run shows whether something else leads to the same streams."""
    if not all(map(editor.project.has_run, body)):
        raise Declined("some of the code that has the split streams never ran")
    source = editor.source(node)
    symbol = source.symbol(statements.root_of(node))
    uses = [
        part
        for statement in body
        for part in ast.walk(statement)
        if isinstance(part, ast.Name | ast.Attribute | ast.Subscript)
        and statements.is_same(part, node)
        and source.symbol(statements.root_of(part)) is symbol
    ]
    if not uses or any(map(inference.is_target, uses)):
        raise Declined(f"the code after it does not just read `{ast.unparse(node)}`")
    for use in uses:
        editor.replace(use, name)


def _is_only_name(editor: Editor, node: ast.expr, statement: ast.stmt) -> bool:
    """Whether the node was made in this block, and nothing has been given it since."""
    source = editor.source(node)
    made, symbol = inference.definition(source, node), source.symbol(node)
    if not (symbol and isinstance(made, ast.Call)):
        return False
    earlier = (it for it in source.scopes.reads(symbol) if source.span(it) < source.span(node))
    is_beside = source.block(source.statement(made)) is source.block(statement)
    return is_beside and all(isinstance(source.parent(it), ast.Attribute) for it in earlier)
