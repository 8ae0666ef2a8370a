"""What the conversions ask about the statements of a function, and about the one around a call."""

import ast
from collections.abc import Iterator

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax.arguments import parameters
from compat._tools.syntax.positions import Span
from compat._tools.syntax.scopes import Comprehension
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code.calls import Function
from compat._tools.upgrade.code.editor import Editor, has_own_lines

Holder = ast.Assign | ast.Expr | ast.Return
_CONDITIONAL = ast.BoolOp | ast.IfExp | ast.Lambda | Comprehension


def is_stable(node: ast.AST | None) -> bool:
    """Whether it can be evaluated twice, as `trainer.models[0]` can."""
    match node:
        case ast.Attribute(value):
            return is_stable(value)
        case ast.Subscript(value, index):
            return is_stable(value) and is_stable(index)
    return isinstance(node, ast.Name | ast.Constant)


def root_of(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node


def is_same(first: ast.AST | None, second: ast.AST | None) -> bool:
    return first is not None and second is not None and ast.unparse(first) == ast.unparse(second)


def names_in(node: ast.AST) -> Iterator[ast.Name]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name))


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


def returns_of(source: Source, function: Function) -> list[ast.Return]:
    found = (node for node in ast.walk(function) if isinstance(node, ast.Return))
    return [node for node in found if source.scopes.scope(node) is function]


def results_of(source: Source, function: Function) -> list[ast.expr | None]:
    """None stands for a bare `return`."""
    if isinstance(function, ast.Lambda):
        return [function.body]
    return [statement.value for statement in returns_of(source, function)]


def holder_of(source: Source, call: ast.expr) -> Holder | None:
    """The statement, if it is `target = call`, `return call` or just the call."""
    statement = source.parent(call)
    if not isinstance(statement, Holder) or statement.value is not call:
        return None
    has_one_target = len(getattr(statement, "targets", [None])) == 1
    return statement if has_one_target and has_own_lines(source, statement) else None


def evaluated_before(source: Source, node: ast.Call) -> list[ast.Call] | None:
    """The other calls that its statement makes first. None unless it makes this one just once."""
    statement = source.statement(node)
    around = [it for it in source.ancestors(node) if source.is_within(it, statement)]
    is_simple = isinstance(statement, Holder | ast.AugAssign | ast.AnnAssign)
    if not is_simple or not has_own_lines(source, statement):
        return None
    if any(isinstance(it, _CONDITIONAL) for it in around):
        return None
    end = source.span(node).end
    return [call for call in calls_in(statement) if source.span(call).end < end]


def follow_with(editor: Editor, statement: Holder, text: str) -> None:
    """`text` runs after the statement's call, even if that is returned."""
    if isinstance(statement, ast.Return):
        name = editor.new_name(statement, "result")
        assign_instead(editor, statement, name)
        text += f"\nreturn {name}"
    editor.after(statement, text)


def assign_instead(editor: Editor, statement: Holder, targets: str) -> None:
    """To no targets, if they are empty."""
    assert statement.value is not None
    editor.unwrap(statement, statement.value, f"{targets} = " if targets else "")


def pair_with(editor: Editor, node: ast.expr, second: str) -> None:
    """`node` becomes the tuple of it and `second`, as a value or as a target."""
    source = editor.source(node)
    is_bare = isinstance(source.parent(node), ast.Return | ast.Assign) and "\n" not in editor.text(
        node
    )
    opening, closing = ("(", ")") if source.needs_parentheses(node) else ("", "")
    editor.surround(
        node,
        opening if is_bare else f"({opening}",
        f"{closing}, {second}" + ("" if is_bare else ")"),
    )


def drop_result_annotation(editor: Editor, function: Function) -> None:
    if annotation := getattr(function, "returns", None):
        source = editor.source(function)
        start, end = source.outer_span(annotation)
        arrow = source.previous_character(start).moved(-1)
        editor.add(function, [Edit(Span(source.previous_character(arrow).moved(1), end), "")])


def add_keyword_parameter(editor: Editor, function: ast.FunctionDef, text: str) -> None:
    source, signature = editor.source(function), function.args
    every = [*parameters(function), *filter(None, [signature.vararg]), *signature.kwonlyargs]
    defaults = filter(None, (*signature.defaults, *signature.kw_defaults))
    end = max([source.span(every[-1]).end, *(source.outer_span(it).end for it in defaults)])
    indent = source.indent_before(source.span(every[-1]).start)
    gap = ", " if indent is None else f",\n{indent}"
    star = "" if signature.vararg or signature.kwonlyargs else f"{gap}*"
    editor.add(function, [insertion(end, star + gap + text)])
