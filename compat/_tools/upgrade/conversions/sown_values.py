"""What a function sows comes out with its result, and the caller puts it into the module."""

import ast
import functools
import re
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.upgrade.code import calls, names, statements
from compat._tools.upgrade.code.calls import Call, Function, Transform
from compat._tools.upgrade.code.editor import Editor, has_own_lines
from compat._tools.upgrade.code.project import Declined, Mark, Project
from compat._tools.upgrade.code.wrapper import editable_calls
from compat._tools.upgrade.conversions.proposal import Affected, Proposal, functions_with


def propose(project: Project) -> Iterator[Proposal]:
    for found in functions_with(project, Code.SOWN_VALUE):
        proposal = None
        for adds_to_earlier in (True, False):
            apply = functools.partial(_convert, found, adds_to_earlier)
            outcome = f"{found.name} returns what it sows"
            proposal = Proposal(
                found.marks[0], Code.SOWN_VALUE, outcome, apply, found.marks, proposal
            )
        assert proposal is not None
        yield proposal


def _convert(found: Affected, adds_to_earlier: bool, project: Project) -> Project:
    """`pop` would also take what an earlier call has sown. Then the function works on a clone."""
    mark, roots = found.marks[0], {re.split(r"[.\[]", path)[0] for path in found.paths}
    if len(roots) > 1:
        raise Declined("it sows into several arguments")
    (name,) = roots
    if not (adds_to_earlier or _have_all_calls_run(project, mark)):
        raise Declined("another caller may come with sown values")
    project = _with_def(project, mark)
    project, callers = editable_calls(project, mark, functools.partial(_suits, name))
    function, editor = callers[0].function, Editor(project)
    source = editor.source(function)
    symbol = source.scopes.look_up(name, function)
    if symbol is None or len(symbol.bindings) > 1:
        raise Declined(f"`{name}` is assigned in the function")
    selection = f"{name}, {_filter(editor, function)}"
    if adds_to_earlier:
        if isinstance(function, ast.Lambda):
            raise Declined("the lambda cannot become a `def`")
        clone = f"{editor.spell('compat', 'clone', function)}({name}, variables=False)"
        first = function.body[ast.get_docstring(function) is not None]
        editor.before(first, f"{name} = {clone}  # so that `sow` adds nothing to the argument")
        sown = f"{editor.spell('compat', 'state', function)}({selection}, copy=True)"
    else:
        sown = f"{editor.spell('compat', 'pop', function)}({selection})"
    gradients = {
        transform for call in callers for transform in call.through if "grad" in transform.name
    }
    has_aux = any(map(_has_aux, gradients))
    has_result = _return_too(editor, function, sown, has_aux)
    for transform in () if has_aux else gradients:
        _turn_aux_on(editor, transform)
    for call in callers:
        _edit_caller(editor, call, name, has_result, has_aux)
    return editor.done()


def _have_all_calls_run(project: Project, mark: Mark) -> bool:
    found = calls.calls_of(project, calls.function_at(project, mark))
    return all(project.has_run(call.node) for call in found)


def _with_def(project: Project, mark: Mark) -> Project:
    """A lambda would grow too long to read."""
    function, editor = calls.function_at(project, mark), Editor(project)
    source = editor.source(function)
    if not isinstance(function, ast.Lambda) or source.comments_within(function):
        return project
    statement = source.statement(function)
    is_own = source.scopes.scope(function) is source.scopes.scope(statement)
    if not is_own or not has_own_lines(source, statement):
        return project
    name = editor.new_name(function, "forward", "sowing")
    body = editor.one_line(function.body)
    editor.before(statement, f"def {name}({ast.unparse(function.args)}):\n    return {body}\n")
    editor.replace(function, name)
    return editor.done()


def _filter(editor: Editor, function: Function) -> str:
    """For all that the program may sow, also where the run did not."""
    project, home = editor.project, editor.source(function)
    sows = [
        Arguments.of(call)
        for it in project.sources("sow")
        for call in inference.calls_named(it, "sow")
    ]
    classes = [cls for it in sows if (cls := it.get(0, "variable_type"))]
    if {project.source_of(cls).nnx_name(cls) for cls in classes} == {"Intermediate"}:
        return editor.spell("flax.nnx", "Intermediate", function)
    symbols = {names.origin(project, cls) for cls in classes}
    if all(it and it is home.scopes.look_up(it.name, function) for it in symbols):
        filters = sorted(it.name for it in symbols if it)
    else:
        keys = {getattr(it.get(1, "name"), "value", None) for it in sows}
        if not all(isinstance(key, str) and key.isidentifier() for key in keys):
            raise Declined("the sown values have neither one class nor plain names")
        contains = editor.spell("flax.nnx", "PathContains", function)
        filters = sorted(f'{contains}("{key}")' for key in keys)
    if not filters:
        raise Declined("no call of `sow` is in sight")
    return filters[0] if len(filters) == 1 else f"({', '.join(filters)})"


def _has_aux(transform: Transform) -> bool:
    return inference.is_constant(transform.options.get("has_aux"), True)


def _turn_aux_on(editor: Editor, transform: Transform) -> None:
    if given := transform.options.get("has_aux"):
        editor.replace(given, "True")
    elif transform.call:
        editor.append_arguments(transform.call, "has_aux=True")
    else:
        raise Declined("the gradient takes no options here")


def _return_too(editor: Editor, function: Function, sown: str, has_aux: bool) -> bool:
    """Gives whether the function has another result."""
    values = statements.results_of(editor.source(function), function)
    statements.drop_result_annotation(editor, function)
    if isinstance(function, ast.FunctionDef) and not values:
        editor.after(function.body[-1], f"return {sown}")
        return False
    for value in values:
        part = _part(value, [1] * has_aux)
        if part is None:
            raise Declined("a result is missing, or is no pair of a loss and its extras")
        statements.pair_with(editor, part, sown)
    return True


def _part(node: ast.expr | None, path: list[int]) -> ast.expr | None:
    for index in path:
        is_pair = isinstance(node, ast.Tuple) and len(node.elts) == 2
        node = node.elts[index] if is_pair and isinstance(node, ast.Tuple) else None
    return node


def _path(call: Call, has_aux: bool) -> list[int]:
    """To the part of the call's result that gets the sown state beside it."""
    names = [transform.name for transform in call.through]
    return [0] * ("value_and_grad" in names) + [1] * has_aux


def _suits(name: str, project: Project, call: Call) -> bool:
    gradients = [it for it in call.through if "grad" in it.name]
    options = [
        it.options.get(key) for it in call.through for key in (*calls.RESULT_OPTIONS, "has_aux")
    ]
    if (
        len(gradients) > 1
        or any(it.name in ("scan", "checkify") or not it.has_plain_options for it in call.through)
        or any(option and not isinstance(option, ast.Constant) for option in options)
        or not statements.is_stable(argument := call.argument(name))
    ):
        return False
    holder = statements.holder_of(project.source_of(call.node), call.node)
    path = _path(call, any(map(_has_aux, gradients)))
    if not isinstance(holder, ast.Assign):
        return holder is not None and not path
    assigned = {it.id for it in statements.names_in(holder.targets[0]) if inference.is_target(it)}
    is_kept = argument is not None and assigned.isdisjoint(
        it.id for it in statements.names_in(argument)
    )
    return is_kept and _part(holder.targets[0], path) is not None


def _edit_caller(editor: Editor, call: Call, name: str, has_result: bool, has_aux: bool) -> None:
    statement, argument = (
        statements.holder_of(editor.source(call.node), call.node),
        call.argument(name),
    )
    assert statement is not None and argument is not None
    update = f"{editor.spell('compat', 'update', call.node)}({ast.unparse(argument)}, "
    if not has_result and isinstance(statement, ast.Expr):
        editor.surround(call.node, update, ")")
        return
    sown, path = editor.new_name(statement, "sown"), _path(call, has_aux)
    part = _part(statement.targets[0], path) if isinstance(statement, ast.Assign) else None
    if not has_result or (part is None and path):
        raise Declined(f"the result of {editor.project.quote(call.node)} is not taken apart")
    after = f"{update}{sown})"
    if part:
        statements.pair_with(editor, part, sown)
    else:
        result = editor.new_name(statement, "result") if isinstance(statement, ast.Return) else "_"
        statements.assign_instead(editor, statement, f"{result}, {sown}")
        after += f"\nreturn {result}" * isinstance(statement, ast.Return)
    editor.after(statement, after)
