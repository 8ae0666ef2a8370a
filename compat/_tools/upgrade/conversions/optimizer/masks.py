"""Optax now sees bare arrays, so a mask or labels must be a tree of bare leaves too."""

import ast
from collections.abc import Callable, Iterator

from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.upgrade.code import calls, statements
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Project

_SECOND_ARGUMENT = ("add_decayed_weights", "masked", "multi_transform", "partition")
_LOOKS_AT_VARIABLES = ("with_path", "is_leaf", "flat_state", ".value", ".type", "map_state")


def with_plain_masks(
    project: Project, constructors: Callable[[Project], list[ast.Call]]
) -> Project:
    editor = Editor(project)
    for mask in _masks(project):
        if not project.has_run(mask):
            raise Declined(f"the mask {project.quote(mask)} never ran")
        function = calls.definition(project, mask)
        if function is None:
            editor.surround(mask, f"{editor.spell('compat', 'pure', mask)}(", ")")
        elif any(word in ast.unparse(function) for word in _LOOKS_AT_VARIABLES):
            weights = _weights(editor, mask, constructors(project))
            opening, closing = ("(", ")") if isinstance(mask, ast.Lambda) else ("", "")
            pure = editor.spell("compat", "pure", mask)
            editor.surround(mask, f"{pure}({opening}", f"{closing}({weights}))")
    return editor.done()


def _masks(project: Project) -> Iterator[ast.expr]:
    for source in project.own_sources("optax"):
        for call in source.nodes(ast.Call):
            made_by = call.func.func if isinstance(call.func, ast.Call) else call.func
            if not any(path.startswith("optax.") for path in source.paths(made_by)):
                continue
            arguments, name = Arguments.of(call), inference.last_name(call.func)
            if name and "GradientTransformation" in name and not project.has_run(call):
                raise Declined(f"{project.quote(call.func)} never ran")
            given = [it for key, it in arguments.named.items() if key.endswith(("mask", "labels"))]
            given += arguments.positional[1:2] if name in _SECOND_ARGUMENT else []
            yield from (it for it in given if not isinstance(it, ast.Constant))


def _weights(editor: Editor, mask: ast.expr, constructors: list[ast.Call]) -> str:
    """The tree that the old optimizer showed to the function."""
    source = editor.source(mask)
    scope = source.scopes.scope(mask)
    beside = [
        call for call in constructors if call in source and source.scopes.scope(call) is scope
    ]
    model = Arguments.of(beside[0]).get(0, "model") if len(beside) == 1 else None
    if model is None or not statements.is_stable(model):
        quoted = editor.project.quote(mask)
        raise Declined(f"the mask {quoted} looks at Variables, and is made apart from its model")
    wrt = Arguments.of(beside[0]).get(2, "wrt")
    filters = editor.text(wrt) if wrt else editor.spell("flax.nnx", "Param", mask)
    return f"{editor.spell('compat', 'state', mask)}({ast.unparse(model)}, {filters})"
