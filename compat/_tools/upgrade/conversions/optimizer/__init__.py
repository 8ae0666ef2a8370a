"""`OldOptimizer` becomes `compat.Optimizer`, and its model goes along wherever it goes.

All of them change together, since one function may get any of them.
"""

import ast
from collections.abc import Iterator

from compat._tools.api_names import OLD_OPTIMIZER, OPTIMIZER
from compat._tools.findings.codes import Code
from compat._tools.migrate.editing.arguments import name_argument
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.upgrade.code import statements
from compat._tools.upgrade.code.editor import Editor
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions import checkpoints
from compat._tools.upgrade.conversions.optimizer import masks
from compat._tools.upgrade.conversions.optimizer.flow import Flow
from compat._tools.upgrade.conversions.proposal import Proposal


def propose(project: Project) -> Iterator[Proposal]:
    if made := _constructors(project):
        outcome = "the optimizer no longer holds its model"
        yield Proposal(project.mark(made[0].func), Code.OLD_OPTIMIZER, outcome, _convert)
    for node in project.references(OLD_OPTIMIZER):
        if isinstance(project.parent(node), ast.ClassDef):
            yield Proposal(project.mark(node), Code.OLD_OPTIMIZER, "", _keep_subclass)


def _keep_subclass(project: Project) -> Project:
    raise Declined("a subclass of the optimizer goes on holding its model, as an OldOptimizer")


def _constructors(project: Project) -> list[ast.Call]:
    references = project.references(OLD_OPTIMIZER)
    return list(filter(None, (inference.call_of(project.source_of(it), it) for it in references)))


def _convert(project: Project) -> Project:
    project = masks.with_plain_masks(_with_names(project), _constructors)
    editor = Editor(project)
    flow, constructors = Flow(editor), _constructors(project)
    for call in constructors:
        arguments = Arguments.of(call)
        model = arguments.get(0, "model")
        if model is None or arguments.has_star:
            raise Declined(f"{project.quote(call)} has a * argument")
        flow.follow(call, ast.unparse(model))
        if len(call.args) == 3:
            editor.add(call, [name_argument(editor.source(call), call.args[2], "wrt")])
        elif "wrt" not in arguments.named:
            editor.append_arguments(call, f"wrt={editor.spell('flax.nnx', 'Param', call.func)}")
    flow.finish()
    if flow.changes_paths:
        checkpoints.require_loadable(project, "the paths of its state")
        _refuse_old_paths(project)
    references = project.references(OLD_OPTIMIZER)
    annotations = [it for it in references if inference.is_annotation(editor.source(it), it)]
    has_other_uses = len(references) > len(constructors) + len(annotations)
    for node in (*(call.func for call in constructors), *(() if has_other_uses else annotations)):
        editor.replace(node, editor.spell("compat", OPTIMIZER, node))
        editor.drop(node)
    return editor.done()


def _refuse_old_paths(project: Project) -> None:
    """`state["model"]` or `state.model` where no run would show it, and `at="model"`."""
    for word in ("model", "opt_state"):
        for source in project.sources(word):
            texts = (
                it for it in source.nodes(ast.Constant) if str(it.value).partition("/")[0] == word
            )
            for use in (*map(source.parent, texts), *source.attributes(word)):
                is_key = isinstance(use, ast.Subscript) or (
                    isinstance(use, ast.Attribute) and checkpoints.is_state(source, use.value)
                )
                if getattr(use, "arg", "") == "at" or (is_key and not project.has_run(use)):
                    raise Declined(f"{project.quote(use)} may name a path that would change")


def _with_names(project: Project) -> Project:
    """A model that is made in the call gets a statement of its own."""
    for number in range(len(_constructors(project))):
        call, editor = _constructors(project)[number], Editor(project)
        model, source = Arguments.of(call).get(0, "model"), editor.source(call)
        if model and not statements.is_stable(model):
            if not (holder := statements.holder_of(source, call)):
                raise Declined(f"the model of {project.quote(call)} has no name")
            name = editor.new_name(call, "model", "net")
            editor.before(holder, f"{name} = {editor.one_line(model)}")
            editor.replace(model, name)
            project = editor.done()
    return project
