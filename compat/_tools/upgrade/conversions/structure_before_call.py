"""`eval()`, `train()`, `init_cache()` and their like move out of the transform, to its callers."""

import ast
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.syntax import inference
from compat._tools.syntax.scopes import Symbol
from compat._tools.upgrade.code import calls, names, statements
from compat._tools.upgrade.code.calls import Call, Function
from compat._tools.upgrade.code.editor import Editor, free_name
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.code.statements import names_in
from compat._tools.upgrade.code.wrapper import editable_calls
from compat._tools.upgrade.conversions.proposal import (
    Affected,
    Proposal,
    functions_with,
    sites_with,
)

_METHODS = frozenset({"eval", "init_cache", "set_attributes", "train"})
_CODES = (Code.STATIC_WRITE, Code.ADDED_ATTRIBUTE, Code.REPLACED_ATTRIBUTE)


class _Moved(NamedTuple):
    before: list[ast.stmt]
    after: list[ast.stmt]

    @property
    def names(self) -> list[ast.Name]:
        return [name for statement in (*self.before, *self.after) for name in names_in(statement)]


def propose(project: Project) -> Iterator[Proposal]:
    codes = {mark: code for code in _CODES[::-1] for mark, _, _ in sites_with(project, code)}
    for found in functions_with(project, *_CODES):
        mark, apply = found.marks[0], functools.partial(_convert, found)
        outcome = f"the module's attributes change outside {found.name}"
        is_optional = codes[mark] is Code.REPLACED_ATTRIBUTE  # Few of those can move.
        yield Proposal(mark, codes[mark], outcome, apply, found.marks, is_optional=is_optional)


def _convert(found: Affected, project: Project) -> Project:
    _moved(project, calls.function_at(project, found.marks[0]), found)
    suits = functools.partial(_suits, found)
    project, callers = editable_calls(project, found.marks[0], suits, at_most=1)
    function, editor = callers[0].function, Editor(project)
    moved = _moved(project, function, found)
    for statement in (*moved.before, *moved.after):
        editor.remove(statement, with_comments=True)
    for call in callers:
        source, given = editor.source(call.node), _arguments(project, call, moved)
        before, after = (
            "\n".join(
                editor.copy(
                    it, {name: ast.unparse(v) for name in names_in(it) if (v := given.get(name))}
                )
                for it in group
            )
            for group in moved
        )
        if before:
            editor.before(source.statement(call.node), before)
        if after and (holder := statements.holder_of(source, call.node)):
            statements.follow_with(editor, holder, after)
    return editor.done()


def _moved(project: Project, function: Function, found: Affected) -> _Moved:
    body = function.body if isinstance(function, ast.FunctionDef) else []
    before = list(_movable(project, function, body, found))
    rest = [statement for statement in body if statement not in before]
    returns = statements.returns_of(project.source_of(function), function)
    has_one_exit = returns in ([], rest[-1:])
    after = list(_movable(project, function, rest[::-1], found)) if has_one_exit else []
    after.reverse()
    if not (before or after) or len(before) + len(after) == len(body):
        raise Declined("the change is not made by statements that can move out of the function")
    return _Moved(before, after)


def _movable(
    project: Project, function: Function, body: Sequence[ast.stmt], found: Affected
) -> Iterator[ast.stmt]:
    """Those that change the structure of a parameter which no earlier statement has used."""
    source = project.source_of(function)
    used: set[Symbol | None] = set()
    closures: dict[str, set[Symbol | None]] = {}
    returns = statements.returns_of(source, function)
    for statement in body:
        symbols = set(map(source.symbol, names_in(statement)))
        own = {it for it in symbols if it and it.scope is function}
        inner = {it for it in own if all(source.is_within(b.node, statement) for b in it.bindings)}
        given = {it for it in own if [type(binding.node) for binding in it.bindings] == [ast.arg]}
        receivers = list(_receivers(project, statement, found))
        roots = {source.symbol(statements.root_of(it)) if it else None for it in receivers}
        is_self_contained = own == inner | given and all(
            source.is_within(read, statement) for it in inner for read in source.scopes.reads(it)
        )
        modules = given if inner else roots  # A loop's variable may stand for any of them.
        if roots and roots <= own and is_self_contained and not modules & used:
            yield statement
        elif isinstance(statement, ast.FunctionDef):
            closures[statement.name] = symbols
        elif any(it is not body[0] and source.is_within(it, statement) for it in returns):
            return
        else:
            used |= symbols.union(*(closures.get(name.id, ()) for name in names_in(statement)))


def _receivers(project: Project, statement: ast.stmt, found: Affected) -> Iterator[ast.expr | None]:
    """Of its changes of structure. None stands for anything else that it does."""
    match statement:
        case ast.If(_, body, orelse) | ast.For(_, _, body, orelse):
            for inner in (*body, *orelse):
                yield from _receivers(project, inner, found)
        case ast.Expr(ast.Call(ast.Attribute(receiver, name))) if _is_structural(
            project, name, found
        ):
            yield receiver
        case ast.Assign([ast.Attribute(receiver, name)]) if _is_changed(name, found):
            yield receiver
        case _:
            yield None


def _is_changed(attribute: str, found: Affected) -> bool:
    return any(path.endswith(f".{attribute}") for path in found.paths)


def _is_structural(project: Project, method: str, found: Affected) -> bool:
    """One of Flax's, or one of the program's that calls such a method or sets what has changed."""
    own = (it for it in names.members(project, method) if isinstance(it, ast.FunctionDef))
    return method in _METHODS or any(
        _is_changed(node.attr, found) if inference.is_target(node) else node.attr in _METHODS
        for function in own
        for node in ast.walk(function)
        if isinstance(node, ast.Attribute)
    )


def _arguments(project: Project, call: Call, moved: _Moved) -> dict[ast.expr, ast.expr | None]:
    """For each use of a parameter."""
    source = project.source_of(call.function)
    return {
        name: call.argument(name.id)
        for name in moved.names
        if isinstance(inference.definition(source, name), ast.arg)
        and getattr(source.symbol(name), "scope", None) is call.function
    }


def _suits(found: Affected, project: Project, call: Call) -> bool:
    moved = _moved(project, call.function, found)
    home, source = project.source_of(call.function), project.source_of(call.node)
    given, scope = _arguments(project, call, moved), source.scopes.scope(call.node)
    earlier = statements.evaluated_before(source, call.node)
    if earlier is None or not all(map(statements.is_stable, given.values())):
        return False
    if moved.after and not statements.holder_of(source, call.node):
        return False
    for name in (name for name in moved.names if name not in given):
        symbol = home.symbol(name)
        if symbol and home.is_within(symbol.scope, call.function):  # as a loop's variable is
            if free_name(scope, name.id) != name.id:
                return False
        elif source.scopes.look_up(name.id, scope) is not symbol:
            return False
    roots = {ast.unparse(statements.root_of(argument)) for argument in given.values() if argument}
    return not any(
        calls.definition(project, it.func) or roots & {name.id for name in names_in(it)}
        for it in earlier
        if not calls.application(source, it) and not calls.as_decorator(source, it)
    )
