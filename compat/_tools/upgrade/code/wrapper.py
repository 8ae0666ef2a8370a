"""Put a plain function in front of a transformed one, where its callers cannot be edited.

It has the name, the signature and the docstring, so the callers stay as they are. The transformed
function is then private, and has that one caller.
"""

import ast
import contextlib
import re
from collections.abc import Callable

from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import default_of, parameters
from compat._tools.syntax.positions import Span
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code import calls
from compat._tools.upgrade.code.calls import Call, Function
from compat._tools.upgrade.code.editor import Editor, indent_of, start_of
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.code.statements import results_of

_OF_TRANSFORMED = {"__wrapped__", "clear_cache", "defjvp", "defjvps", "defvjp", "eval_shape"}
_OF_TRANSFORMED |= {"fun", "jitted_fn", "lower", "trace"}

Suits = Callable[[Project, Call], bool]


def editable_calls(
    project: Project, mark: Mark, suits: Suits, *, at_most: int | None = None
) -> tuple[Project, list[Call]]:
    """All calls of the function that is transformed there, with a wrapper if some do not suit.

    A wrapper is also preferred to more than `at_most` calls.
    """
    plain = None
    with contextlib.suppress(Declined):
        plain = _suitable(project, mark, suits)
    if plain and len(plain) <= (at_most or len(plain)):
        return project, plain
    try:
        wrapped = with_wrapper(project, mark)
        return wrapped, _suitable(wrapped, mark, suits)
    except Declined:
        return project, _suitable(project, mark, suits)


def _suitable(project: Project, mark: Mark, suits: Suits) -> list[Call]:
    found = [
        c for c in calls.calls_of(project, calls.function_at(project, mark)) if not c.is_partial
    ]
    if not found:
        raise Declined("no call of the function is in sight")
    for call in found:
        project.require_own(call.node)
        if not suits(project, call):
            raise Declined(
                f"the call {project.quote(call.node)} is not in a form that can be edited"
            )
    return found


def with_wrapper(project: Project, mark: Mark, *, is_outermost: bool = False) -> Project:
    """With `is_outermost`, the transforms that are stacked on that one go to the wrapper."""
    editor, applied = Editor(project), calls.applied_at(project, mark)
    source, site = editor.source(applied), project.site_at(mark)
    if isinstance(applied, ast.FunctionDef) and site:
        decorators = applied.decorator_list
        others = [at for at, node in enumerate(decorators) if not calls.as_decorator(source, node)]
        own = decorators.index(site.call or site.node)
        if own < max(others, default=0):
            raise Declined("another decorator stands below the transform")
        first = own if is_outermost else max(others, default=-1) + 1
        _wrap_decorated(editor, applied, decorators[first])
    elif isinstance(applied, ast.Call):
        _wrap_assigned(editor, applied, calls.function_at(project, mark))
    return editor.done()


def _wrap_decorated(editor: Editor, function: ast.FunctionDef, first: ast.expr) -> None:
    """The decorators above `first` go to the wrapper."""
    source, private = editor.source(function), _private_name(editor, function.name)
    start, indent = source.span(function).start, indent_of(source, function)
    if not (
        head := re.match(rf"def\s+({function.name})", source.lines[start.line - 1][start.offset :])
    ):
        raise Declined(f"`{function.name}` is no plain function")
    editor.add(function, [Edit(Span(start.moved(head.start(1)), start.moved(head.end())), private)])
    colon = source.previous_character(start_of(source, function.body[0]))
    written = source.between(start.moved(head.end()), colon)
    shortened, arguments = _forwarding(function, function.decorator_list)
    reference, repeated = private, ""
    if isinstance(cls := source.parent(function), ast.ClassDef):
        if calls.has_decorator(function, "classmethod"):
            raise Declined("it is a class method")
        is_static = calls.has_decorator(function, "staticmethod")
        reference = f"{cls.name if is_static else arguments.pop(0)}.{private}"
        repeated = f"@staticmethod\n{indent}" * is_static
    lines = [_passing_on(source, function, reference, arguments)]
    if ast.get_docstring(function) is not None:
        lines.insert(0, source.between(*source.span(function.body[0])))
        editor.remove(function.body[0])
    inner = source.indent_before(start_of(source, function.body[0])) or f"{indent}    "
    text = "".join(f"\n{inner}{line}" for line in lines)
    gap = "\n" * (2 if indent else 3)
    at = source.previous_character(source.outer_span(first).start)
    wrapper = f"def {function.name}{shortened or written}:{text}{gap}{indent}{repeated}"
    editor.add(function, [insertion(at, wrapper)])


def _wrap_assigned(editor: Editor, applied: ast.Call, function: Function) -> None:
    """For `name = transform(function)`."""
    source, stack = editor.source(applied), [applied]
    while calls.application(source, outer := source.parent(stack[-1])):
        assert isinstance(outer, ast.Call)
        stack.append(outer)
    target = inference.assigned_target(source, stack[-1])
    if not isinstance(target, ast.Name) or isinstance(source.scopes.scope(target), ast.ClassDef):
        raise Declined("the transformed function has no name of its own")
    private, statement = _private_name(editor, target.id), source.statement(target)
    shortened, arguments = _forwarding(function, list(stack))
    signature = shortened or f"({_without_annotations(function)})"
    line = _passing_on(editor.source(function), function, private, arguments)
    gap = "\n" * (1 if indent_of(source, statement) else 2)
    block = source.block(statement)
    following = block[block.index(statement) + 1 :]
    blank = (
        start_of(source, following[0]).line - source.span(statement).end.line - 1
        if following
        else 2
    )
    editor.replace(target, private)
    editor.after(statement, f"{gap}def {target.id}{signature}:\n    {line}{gap[blank:]}")


def _private_name(editor: Editor, name: str) -> str:
    """Raises Declined if the wrapper would lack something, such as `step.lower`."""
    for use in map(editor.project.parent, editor.project.mentions(name)):
        if isinstance(use, ast.Attribute) and use.attr in _OF_TRANSFORMED:
            raise Declined(f"{editor.project.quote(use)} needs the transformed function")
    private = f"_{name.strip('_')}_inner" if name.startswith("_") else f"_{name}"
    if any(re.search(rf"\b{private}\b", it.code) for it in editor.project.sources(private)):
        raise Declined(f"the name `{private}` is not free")
    return private


def _passing_on(source: Source, function: Function, private: str, arguments: list[str]) -> str:
    has_result = any(results_of(source, function))
    return "return " * has_result + f"{private}({', '.join(arguments)})"


def _without_annotations(function: Function) -> str:
    signature = ast.parse(f"def f({ast.unparse(function.args)}): ...").body[0]
    for node in ast.walk(signature):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(vars(signature)["args"])


def _forwarding(function: Function, transforms: list[ast.expr]) -> tuple[str | None, list[str]]:
    """A signature, if the function's own will not do, and the arguments to pass on.

    A default is a constant of the trace. If the wrapper passed it, it would be traced.
    """
    signature, positional = function.args, [it.arg for it in parameters(function)]
    options = (it for node in transforms for it in ast.walk(node) if isinstance(it, ast.keyword))
    static = {
        positional[value] if type(value) is int and value < len(positional) else value
        for option in options
        if option.arg in ("static_argnames", "static_argnums")
        for value in (getattr(node, "value", None) for node in ast.walk(option.value))
    }
    defaults = {
        it.arg: default_of(signature, it) for it in (*parameters(function), *signature.kwonlyargs)
    }
    if any(
        v and name not in static and not inference.is_constant(v, None)
        for name, v in defaults.items()
    ):
        required = [name for name in positional if defaults[name] is None]
        if {"args", "kwargs"} & set(required):
            raise Declined("it has a parameter called `args` or `kwargs`")
        arguments = [*required, "*args", "**kwargs"]
        return f"({', '.join(arguments)})", arguments
    return None, [
        *positional,
        *([f"*{signature.vararg.arg}"] if signature.vararg else ()),
        *(f"{it.arg}={it.arg}" for it in signature.kwonlyargs),
        *([f"**{signature.kwarg.arg}"] if signature.kwarg else ()),
    ]
