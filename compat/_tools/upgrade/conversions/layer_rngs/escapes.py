"""Whether code outside a module's holder may call it, and so would not pass it an `Rngs`.

Any object may have an attribute of the same name, as `config.dropout` does. So the value is
followed through names, containers and functions, to see if anything calls it.
"""

import ast
from collections.abc import Collection, Iterator

from compat._tools.api_names import ALL_TRANSFORMS
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.upgrade.code import calls, names
from compat._tools.upgrade.code.project import Declined, Project

_CONTAINERS = ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp | ast.GeneratorExp
_CHOICES = ast.BoolOp | ast.IfExp | ast.Starred | ast.Subscript
_GIVE_IT_BACK = {"Sequential", "clone", "copy", "deepcopy", "partial", "split", "merge"}
_GIVE_IT_BACK |= {"dict", "enumerate", "iter", "list", "next", "reversed", "tuple", "zip"}


def may_be_called(project: Project, node: ast.expr, methods: Collection[str]) -> bool:
    holders = [node]
    try:
        for holder in holders:
            holders += (it for it in _next_holders(project, holder, methods) if it not in holders)
    except Declined:
        return True
    return False


def _next_holders(project: Project, node: ast.expr, methods: Collection[str]) -> Iterator[ast.expr]:
    """Raises Declined if this use calls it, or takes it out of sight."""
    match user := project.user_of(node):
        case ast.Call(function, given, named) if function is node:
            if "__call__" in methods and (given or named):  # `rngs.dropout()` has none.
                raise Declined
        case ast.Call():
            yield from _inside(project, user, node)
        case ast.Attribute(_, name):
            if name in methods:
                raise Declined
            yield from [user] * (name == "layers")
        case ast.Assign(targets):
            yield from (read for target in targets for read in _reads(project, target))
        case ast.AnnAssign() | ast.NamedExpr() | ast.For() | ast.comprehension():
            yield from _reads(project, user.target)
        case ast.Return() | ast.Lambda() | ast.Yield():
            raise Declined
        case _ if isinstance(user, _CONTAINERS | _CHOICES):
            yield user


def _reads(project: Project, target: ast.expr) -> Iterator[ast.expr]:
    source = project.source_of(target)
    for part in ast.walk(target):
        if isinstance(part, ast.Attribute) and is_target(part):
            yield from (it for it in project.attributes(part.attr) if not is_target(it))
        elif isinstance(part, ast.Name) and is_target(part) and (symbol := source.symbol(part)):
            yield from source.scopes.reads(symbol)


def _inside(project: Project, call: ast.Call, argument: ast.expr) -> Iterator[ast.expr]:
    source, name = project.source_of(call), last_name(call.func)
    function: ast.AST | None = calls.definition(project, call.func)
    if isinstance(function, ast.ClassDef):
        function = calls.initializer(function)
        if function is None:  # A dataclass has an attribute for each keyword.
            field = getattr(project.parent(argument), "arg", "")
            yield from project.attributes(field)
            return
    if isinstance(function, calls.Function):
        home = project.source_of(function)
        is_bound = isinstance(home.parent(function), ast.ClassDef)
        route = calls.Call(
            call, function, (), is_bound and not calls.has_decorator(function, "staticmethod"), None
        )
        found = [it for it in calls.parameter_names(function) if route.argument(it) is argument]
        if not (symbol := found and home.scopes.look_up(found[0], function)):
            raise Declined
        yield from home.scopes.reads(symbol)
    elif name in _GIVE_IT_BACK | ALL_TRANSFORMS or calls.application(source, call):
        yield call
    elif not _is_of_a_library(project, call.func):
        raise Declined


def _is_of_a_library(project: Project, function: ast.expr) -> bool:
    """Also in `compat.with_old_rngs(nnx.Dropout)`."""
    if isinstance(function, ast.Call):
        return all(_is_of_a_library(project, it) for it in (function.func, *function.args))
    return bool(project.source_of(function).paths(function)) and not names.origin(project, function)
