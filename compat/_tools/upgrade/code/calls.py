"""From a transform to its function, and from a function to each call that reaches it."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.api_names import WRAPPING_TRANSFORMS
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments, parameters
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code import names
from compat._tools.upgrade.code.project import Declined, Mark, Project

Function = ast.FunctionDef | ast.Lambda

RESULT_OPTIONS = ("out_axes", "out_shardings", "out_specs")
_KEEP_THE_SIGNATURE = WRAPPING_TRANSFORMS | {
    "fork_rngs",
    "split_rngs",
    "with_jax_containers",
    "with_rngs",
}
_OF_JAX = [f"jax.{name}" for name in (*WRAPPING_TRANSFORMS, "checkpoint")]


class Transform(NamedTuple):
    name: str
    reference: ast.expr
    call: ast.Call | None
    """The one that has the options."""

    @property
    def options(self) -> dict[str, ast.expr]:
        return Arguments.of(self.call).named

    @property
    def has_plain_options(self) -> bool:
        """Whether `options` has them all."""
        arguments = Arguments.of(self.call)
        return len(arguments.unnamed) <= 1 and not arguments.has_star


def as_decorator(source: Source, node: ast.expr) -> Transform | None:
    """For `t`, `t(option=...)` and `partial(t, option=...)`."""
    call = node if isinstance(node, ast.Call) else None
    reference = inference.bound_by_partial(source, node) or (call.func if call else node)
    if call and call.args and reference is call.func:
        return None
    name = source.api_member(reference)
    if source.is_surely(reference, *_OF_JAX):
        name = min(source.paths(reference)).removeprefix("jax.").replace("checkpoint", "remat")
    return Transform(name, reference, call) if name in _KEEP_THE_SIGNATURE else None


def application(source: Source, node: ast.AST) -> tuple[Transform, ast.expr] | None:
    """The transform and its function, if `node` is `t(f, ...)` or `t(...)(f)`."""
    if not isinstance(node, ast.Call) or not (transform := as_decorator(source, node.func)):
        return None
    function = Arguments.of(node).get(0, "f", "fun")
    if transform.call and {"f", "fun"} & transform.options.keys():
        return None
    return (transform._replace(call=transform.call or node), function) if function else None


def partially_applied(source: Source, node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Call) and source.is_surely(node.func, "compat.cached_partial"):
        return Arguments.of(node).get(0)
    return inference.bound_by_partial(source, node)


def definition(project: Project, node: ast.AST | None) -> Function | ast.ClassDef | None:
    """What runs when `node` is called, through any transforms and partials."""
    seen = set()
    while node is not None and node not in seen:
        seen.add(node)
        if isinstance(node, Function | ast.ClassDef):
            return node
        source = project.source_of(node)
        if applied := application(source, node):
            node = applied[1]
        else:
            node = partially_applied(source, node) or names.value_of(project, node)
    return None


def applied_at(project: Project, mark: Mark) -> ast.FunctionDef | ast.Call:
    """The `def` that the transform there decorates, or else the call that applies it."""
    site = project.site_at(mark)
    if site is None or site.name not in WRAPPING_TRANSFORMS:
        raise Declined("only a transform such as `jit` or `vmap` is converted in this way")
    source = project.source_of(site.node)
    if isinstance(site.decorated, ast.FunctionDef):
        return site.decorated
    for call in (site.call, site.call and inference.call_of(source, site.call)):
        if call and application(source, call):
            return call
    raise Declined("the transform is not applied where it is named")


def function_at(project: Project, mark: Mark) -> Function:
    function = definition(project, applied_at(project, mark))
    if not isinstance(function, Function):
        raise Declined("the transformed function is not in sight")
    return function


def parameter_names(function: Function) -> list[str]:
    return [parameter.arg for parameter in (*parameters(function), *function.args.kwonlyargs)]


def initializer(cls: ast.ClassDef) -> ast.FunctionDef | None:
    methods = (it for it in cls.body if isinstance(it, ast.FunctionDef))
    return next((it for it in methods if it.name == "__init__"), None)


def has_decorator(function: Function, name: str) -> bool:
    return name in map(inference.last_name, getattr(function, "decorator_list", ()))


class Call(NamedTuple):
    """A call that reaches a function, or a `partial` on the way to one."""

    node: ast.Call
    function: Function
    through: tuple[Transform, ...]
    """The innermost first."""
    bound: int
    """How many parameters come before this call's positional arguments."""
    receiver: ast.expr | None
    """The first argument, in `receiver.method(...)`."""
    is_partial: bool = False

    def argument(self, name: str) -> ast.expr | None:
        arguments = Arguments(self.node.args[self.is_partial :], self.node.keywords)
        positional = [parameter.arg for parameter in parameters(self.function)]
        if name not in positional:
            return arguments.named.get(name)
        position = positional.index(name) - self.bound
        if position < 0:
            return self.receiver if name == positional[0] else None
        return arguments.get(position, name)


def calls_of(project: Project, function: Function) -> list[Call]:
    """Raises Declined unless every use of the function leads to a call."""
    source = project.source_of(function)
    start = Call(ast.Call(ast.Name(""), [], []), function, (), 0, None)
    if isinstance(function, ast.Lambda):
        return list(_follow(project, function, start))
    for decorator in reversed(function.decorator_list):
        if transform := as_decorator(source, decorator):
            start = start._replace(through=(*start.through, transform))
        elif inference.last_name(decorator) not in ("staticmethod", "classmethod"):
            raise Declined(f"the decorator {project.quote(decorator)} may change its signature")
    cls = source.parent(function)
    if isinstance(cls, ast.ClassDef) and function.name == "__init__":
        return [start._replace(node=call, bound=1) for call in constructions(project, cls)]
    found: list[Call] = []
    for use in names.uses_of(project, function):
        route = start
        if isinstance(cls, ast.ClassDef) and isinstance(use, ast.Attribute):
            is_on_class = ast.unparse(use.value) in (cls.name, "type(self)")
            is_bound = has_decorator(function, "classmethod") or not is_on_class
            if is_bound and not has_decorator(function, "staticmethod"):
                route = start._replace(bound=1, receiver=use.value)
        found += _follow(project, use, route)
    return found


def constructions(project: Project, cls: ast.ClassDef) -> list[ast.Call]:
    """Raises Declined if the class is handed on or has a subclass."""
    found = []
    for use in names.uses_of(project, cls):
        source, around = project.source_of(use), project.parent(use)
        test = source.enclosing(use, ast.Call)
        is_tested = test is not None and source.is_surely(test.func, "builtins.isinstance")
        if call := inference.call_of(source, use):
            found.append(call)
        elif not (
            is_tested or isinstance(around, ast.Attribute) or inference.is_annotation(source, use)
        ):
            raise Declined(f"the class {project.quote(use)} is handed on or derived from")
    return found


def _follow(project: Project, node: ast.expr, route: Call) -> Iterator[Call]:
    source, user = project.source_of(node), project.user_of(node)
    applied, target = application(source, user), inference.assigned_target(source, node)
    if call := inference.call_of(source, node):
        yield route._replace(node=call)
    elif isinstance(user, ast.Call) and applied and applied[1] is node:
        yield from _follow(project, user, route._replace(through=(*route.through, applied[0])))
    elif isinstance(user, ast.Call) and partially_applied(source, user) is node:
        if Arguments.of(user).hides_positions:
            raise Declined(f"{project.quote(user)} has a * argument")
        yield route._replace(node=user, is_partial=True)
        yield from _follow(project, user, route._replace(bound=route.bound + len(user.args) - 1))
    elif isinstance(target, ast.Name | ast.Attribute):
        for use in names.uses_of(project, target):
            yield from _follow(project, use, route._replace(receiver=None))
    else:
        raise Declined(f"{project.quote(node)} is handed on, so not all of its calls are in sight")
