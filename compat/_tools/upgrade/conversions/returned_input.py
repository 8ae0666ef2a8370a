"""A function no longer returns the modules that it was given. Writes reach them anyway."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.edits import Edit
from compat._tools.syntax import inference
from compat._tools.syntax.positions import Span
from compat._tools.upgrade.code import calls, statements
from compat._tools.upgrade.code.calls import Call, Function
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.code.statements import is_same
from compat._tools.upgrade.code.wrapper import editable_calls
from compat._tools.upgrade.conversions.proposal import Affected, Proposal, functions_with


class _Result(NamedTuple):
    values: list[ast.expr]
    """Of each `return`."""
    items: list[ast.expr]
    """Of the first. A value that is no tuple is its one item."""
    inputs: dict[int, ast.expr]

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.values[0], ast.Tuple)


def propose(project: Project) -> Iterator[Proposal]:
    for found in functions_with(project, Code.RETURNED_INPUT):
        outcome = f"{found.name} no longer returns what it was given"
        apply = functools.partial(_convert, found)
        yield Proposal(found.marks[0], Code.RETURNED_INPUT, outcome, apply, found.marks)


def _convert(found: Affected, project: Project) -> Project:
    _result(project, calls.function_at(project, found.marks[0]), found)
    project, callers = editable_calls(project, found.marks[0], functools.partial(_suits, found))
    function, editor = callers[0].function, Editor(project)
    result = _result(project, function, found)
    for value in result.values:
        if len(result.inputs) < len(result.items):
            _drop_items(editor, value, result)
        elif isinstance(function, ast.Lambda):
            raise Declined("the lambda has no other result")
        else:
            _drop_return(editor, function, editor.source(value).statement(value))
    _drop_annotation(editor, function, result)
    for transform in {transform for call in callers for transform in call.through}:
        for option in filter(None, map(transform.options.get, calls.RESULT_OPTIONS)):
            if isinstance(option, ast.Tuple) and len(option.elts) == len(result.items) > len(
                result.inputs
            ):
                _drop_items(editor, option, result)
    for call in callers:
        _edit_caller(editor, call, result)
    return editor.done()


def _result(project: Project, function: Function, found: Affected) -> _Result:
    source = project.source_of(function)
    values = statements.results_of(source, function)
    rows = [value.elts if isinstance(value, ast.Tuple) else [value] for value in values if value]

    def is_input(node: ast.expr) -> bool:
        symbol = inference.bound_once(source, statements.root_of(node))
        is_parameter = (
            symbol and symbol.scope is function and symbol.name in calls.parameter_names(function)
        )
        text = ast.unparse(node)
        is_named = any(
            path == text or path.startswith((f"{text}.", f"{text}[")) for path in found.paths
        )
        return bool(is_parameter) and statements.is_stable(node) and is_named

    shapes = {
        (type(value) is ast.Tuple, *(is_input(item) and ast.unparse(item) for item in row))
        for value, row in zip(values, rows, strict=False)
    }
    has_star = any(isinstance(item, ast.Starred) for row in rows for item in row)
    if len(rows) < len(values) or len(shapes) != 1 or has_star or not any(map(is_input, rows[0])):
        raise Declined("the argument is not plainly an item of every result")
    inputs = {at: item for at, item in enumerate(rows[0]) if is_input(item)}
    return _Result([value for value in values if value], rows[0], inputs)


def _as_the_caller_has_it(call: Call, item: ast.expr) -> str | None:
    root = ast.unparse(statements.root_of(item))
    argument = call.argument(root)
    if argument is None or not statements.is_stable(argument):
        return None
    return ast.unparse(argument) + ast.unparse(item).removeprefix(root)


def _suits(found: Affected, project: Project, call: Call) -> bool:
    result = _result(project, call.function, found)
    if any("grad" in it.name or it.name in ("scan", "checkify") for it in call.through):
        return False
    given = {at: _as_the_caller_has_it(call, item) for at, item in result.inputs.items()}
    match statements.holder_of(project.source_of(call.node), call.node):
        case ast.Expr():
            return True
        case ast.Return():
            return all(given.values())
        case ast.Assign([target]):
            targets = getattr(target, "elts", []) if result.is_tuple else [target]
            is_whole = len(targets) == len(result.items) and ast.Starred not in map(type, targets)
            return is_whole and all(ast.unparse(targets[at]) in ("_", given[at]) for at in given)
    return False


def _edit_caller(editor: Editor, call: Call, result: _Result) -> None:
    statement = statements.holder_of(editor.source(call.node), call.node)
    if isinstance(statement, ast.Assign):
        if len(result.inputs) == len(result.items):
            statements.assign_instead(editor, statement, "")
        else:
            _drop_items(editor, statement.targets[0], result)
    elif isinstance(statement, ast.Return):
        texts, kept = [], list[str]()
        for at, item in enumerate(result.items):
            if at in result.inputs:
                texts.append(_as_the_caller_has_it(call, item) or "")
            else:
                is_own = isinstance(item, ast.Name) and not any(
                    is_same(item, it) for it in result.items[:at]
                )
                wish = (
                    ast.unparse(item) if is_own else f"result_{len(kept) + 1}" if kept else "result"
                )
                kept.append(editor.new_name(statement, wish, f"new_{wish}"))
                texts.append(kept[-1])
        statements.assign_instead(editor, statement, ", ".join(kept))
        editor.after(
            statement, f"return {', '.join(texts)}" + "," * (result.is_tuple and len(texts) == 1)
        )


def _drop_items(editor: Editor, holder: ast.expr, result: _Result) -> None:
    assert isinstance(holder, ast.Tuple | ast.List)
    kept = [item for at, item in enumerate(holder.elts) if at not in result.inputs]
    source = editor.source(holder)
    if len(kept) == 1 and not source.comments_within(holder):
        is_long = "\n" in editor.text(kept[0]) and not isinstance(kept[0], ast.Call)
        return editor.unwrap(holder, kept[0], "(" * is_long, ")" * is_long)
    editor.remove_items(holder, [item for item in holder.elts if item not in kept])
    if len(kept) == 1:  # It must not stay a tuple.
        comma = source.next_token(source.outer_span(kept[0]).end)
        if source.character(comma) == ",":
            editor.add(holder, [Edit(Span(comma, comma.moved(1)), "")])


def _drop_return(editor: Editor, function: ast.FunctionDef, statement: ast.stmt) -> None:
    if statement is function.body[-1]:
        editor.remove(statement)
    else:
        editor.replace(statement, "return")


def _drop_annotation(editor: Editor, function: Function, result: _Result) -> None:
    if not (annotation := getattr(function, "returns", None)):
        return
    items = getattr(getattr(annotation, "slice", None), "elts", [])
    kept = [item for at, item in enumerate(items) if at not in result.inputs]
    if len(result.inputs) == len(result.items):
        editor.replace(annotation, "None")
    elif len(items) != len(result.items):
        statements.drop_result_annotation(editor, function)
    elif len(kept) == 1:
        editor.unwrap(annotation, kept[0])
    else:
        _drop_items(editor, annotation.slice, result)
