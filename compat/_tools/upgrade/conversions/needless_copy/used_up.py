"""Whether the result of `state` or `split` is used up before anything is written."""

import ast
from collections.abc import Iterator

from compat._tools.syntax.inference import is_target
from compat._tools.upgrade.code import names
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions.needless_copy import effects

_PLAIN_ATTRIBUTES = ("ndim", "shape", "size", "value")


def is_used_up(project: Project, call: ast.Call, *, is_split: bool) -> bool:
    """Raises Declined if its Variables may get out of sight."""
    source = project.source_of(call)
    ends, first = list(_ends(project, call, is_split=is_split)), source.statement(call)
    block = source.block(first)
    following = block[block.index(first) :]
    last = max((_index(project, following, end) for end in ends), default=0)
    parts: list[ast.AST] = [*following[: last + 1]] if last else ends
    # `update` writes, but only when it has read all.
    final = (
        getattr(following[last], "value", None) if isinstance(following[last], ast.Expr) else None
    )
    return all(
        effects.writes_nothing(project, node) or (node is final and node in ends)
        for part in parts
        for node in ast.walk(part)
    )


def _index(project: Project, block: list[ast.stmt], node: ast.AST) -> int:
    for at, statement in enumerate(block):
        if project.source_of(statement).is_within(node, statement):
            return at
    raise Declined


def _ends(project: Project, node: ast.expr, *, is_split: bool = False) -> Iterator[ast.AST]:
    """Where the Variables that `node` holds are last seen."""
    source, user = project.source_of(node), project.user_of(node)
    if is_target(user):
        raise Declined
    match user:
        case ast.Call() if effects.consumes(project, user):
            yield user
        case ast.Call() if effects.writes_nothing(project, user):
            yield from _ends(project, user)
        case ast.Attribute(_, name) if name in _PLAIN_ATTRIBUTES:
            yield user
        case ast.Attribute() | ast.Subscript() | ast.Tuple() | ast.List() | ast.Dict():
            yield from _ends(project, user)
        case ast.FormattedValue() | ast.Expr():
            yield user
        case ast.Return() | ast.Lambda() if effects.is_compiled_by_jax(
            project, source.scopes.scope(node)
        ):
            yield node
        case ast.Assign([ast.Tuple(targets)]):
            for target in targets[is_split:]:  # A GraphDef has no Variable.
                yield from _ends_of_name(project, target, user)
        case ast.Assign([target]):
            yield from _ends_of_name(project, target, user)
        case _:
            raise Declined


def _ends_of_name(project: Project, target: ast.expr, assignment: ast.Assign) -> Iterator[ast.AST]:
    source = project.source_of(target)
    symbol, block = source.symbol(target), source.block(assignment)
    if symbol is None or symbol.scope is not source.scopes.scope(target):
        raise Declined
    following = block[block.index(assignment) + 1 :]
    again = [source.statement(it.node) for it in symbol.bindings if it.node is not target]
    end = next((it for it in following if it in again and isinstance(it, ast.Assign)), None)
    lifetime = following[: following.index(end) + 1] if end else following
    later = [it for it in again if not source.surely_precedes(it, assignment)]
    for read in names.reads(project, symbol):
        if read not in source or source.scopes.scope(read) is not symbol.scope:
            raise Declined
        if any(source.is_within(read, statement) for statement in lifetime):
            yield from _ends(project, read)
        elif not (end or any(source.surely_precedes(it, read) for it in later)):
            raise Declined
