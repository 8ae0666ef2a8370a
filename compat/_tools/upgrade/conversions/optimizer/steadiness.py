"""The expression for a model must not move on to another while its optimizer stays."""

import ast
from collections.abc import Sequence

from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.scopes import Symbol
from compat._tools.upgrade.code.project import Declined, Project


def require_steady(project: Project, optimizer: Symbol, model: str) -> None:
    source = project.source_of(optimizer.scope)
    together = {source.statement(it.node) for it in optimizer.bindings}
    last = max(it.since for it in optimizer.bindings)
    for part in ast.walk(ast.parse(model)):
        if isinstance(part, ast.Attribute):
            require_steady_attribute(project, part.attr, [it.node for it in optimizer.bindings])
        symbol = source.scopes.look_up(getattr(part, "id", ""), optimizer.scope)
        for binding in symbol.bindings if symbol and len(symbol.bindings) > 1 else ():
            statement = source.statement(binding.node)
            is_alias = last_name(getattr(statement, "value", None)) == "model"
            is_earlier = binding.since <= last and len(optimizer.bindings) == 1
            if not (statement in together or is_alias or is_earlier):
                raise Declined(f"`{model}` is assigned again while `{optimizer.name}` holds it")


def require_steady_attribute(project: Project, name: str, optimizers: Sequence[ast.AST]) -> None:
    """It may be set where an object is made, and where the optimizer is then set too."""
    for target in filter(is_target, project.attributes(name)):
        source = project.source_of(target)
        scope, start = source.scopes.scope(target), source.span(source.statement(target)).start
        beside = [it for it in optimizers if it in source and source.scopes.scope(it) is scope]
        is_followed = any(start <= source.span(source.statement(it)).start for it in beside)
        is_first = getattr(scope, "name", "") == "__init__" and last_name(target.value) == "self"
        if not (is_followed or (is_first and not beside)):
            raise Declined(f"{project.quote(target)} may change while an optimizer holds the model")
