"""Give a function a parameter for the model, just before the one for its optimizer."""

import ast
from collections.abc import Collection

from compat._tools.syntax import inference
from compat._tools.syntax.arguments import default_of, parameters
from compat._tools.syntax.scopes import Scope, Symbol
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code.calls import RESULT_OPTIONS, Call, Transform
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined

_COUNTING = ("argnums", "donate_argnames", "donate_argnums", "static_argnums")
_BY_POSITION = ("in_axes", "in_shardings", "in_specs", *RESULT_OPTIONS)


def name_for_model(
    source: Source, optimizer: Symbol | None, scope: Scope, taken: Collection[str]
) -> str:
    """That of `model = optimizer.model`, or one that hides nothing and that nothing hides."""
    reads = source.scopes.reads(optimizer) if optimizer else []
    for use in map(source.parent, reads):
        alias = inference.bound_once(source, inference.assigned_target(source, use))
        if getattr(use, "attr", "") == "model" and alias and alias.scope is scope:
            return alias.name
    for name in ("model", "net", f"{optimizer.name if optimizer else 'other'}_model"):
        outer = source.scopes.look_up(name, scope)
        inside = (it for it in source.names(name) if source.is_within(it, scope))
        is_used = outer in map(source.symbol, inside) or (outer and outer.scope is scope)
        meanings = {source.scopes.look_up(name, source.scopes.scope(it)) for it in reads}
        if not is_used and meanings <= {outer} and name not in taken:
            return name
    raise Declined("no name is free for the model")


def add_parameter(editor: Editor, name: str, before: ast.arg, callers: list[Call]) -> None:
    function = callers[0].function
    if default_of(function.args, before):
        raise Declined(f"the parameter `{before.arg}` has a default")
    editor.insert_item(before, name)
    position = [*parameters(function), before].index(before)
    is_method = isinstance(editor.project.parent(function), ast.ClassDef)
    for transform, call in {it: one for one in callers for it in one.through}.items():
        # A method that is transformed after it is bound does not count `self`.
        is_decorator = editor.source(transform.reference).statement(transform.reference) is function
        is_bound = is_method and not is_decorator and call.bound > 0
        _make_room(editor, transform, position - is_bound, before.arg, name)


def _make_room(
    editor: Editor, transform: Transform, position: int, optimizer: str, model: str
) -> None:
    """In the options that count arguments. What was donated with the optimizer still is."""
    options, quoted = transform.options, editor.project.quote(transform.reference)
    is_uniform = all(isinstance(options[it], ast.Constant) for it in _BY_POSITION if it in options)
    if not (transform.has_plain_options and is_uniform):
        raise Declined(f"the options of {quoted} go by position")
    if "grad" in transform.name and position == 0 and "argnums" not in options:
        raise Declined(f"{quoted} differentiates the optimizer")
    for name in filter(options.__contains__, _COUNTING):
        for entry in getattr(options[name], "elts", [options[name]]):
            if not isinstance(entry, ast.Constant):
                raise Declined(f"`{name}` of {quoted} is not written out")
            if name.startswith("donate") and entry.value in (position, optimizer):
                text = editor.text(entry)
                both = f"{text.replace(optimizer, model)}, {text}"
                both = both if entry.value == optimizer else f"{position}, {position + 1}"
                editor.replace(entry, f"({both})" if entry is options[name] else both)
            elif type(entry.value) is int and entry.value >= position:
                editor.replace(entry, str(entry.value + 1))
