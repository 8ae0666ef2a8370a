"""Whether one function can tell that JAX copies its plain containers, and sorts their keys."""

import ast
import builtins
import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.api_names import VALUE_NAMES

Function = ast.FunctionDef | ast.Lambda

_WRITES = {"append", "clear", "extend", "insert", "pop", "popitem", "remove", "setdefault"}
_SEES_ORDER = {"items", "keys", "values"}
_GIVES_PARTS = _SEES_ORDER | {"copy", "get", "pop"}
_PASSES_PARTS = {"dict", "enumerate", "iter", "list", "next", "reversed", "sorted", "tuple", "zip"}
_IGNORE_ORDER = set(
    """abs bool callable float getattr hasattr int isinstance len max min print range round slice
    sorted super type""".split()  # noqa: SIM905
)
_SEE_ORDER = vars(builtins).keys() - _IGNORE_ORDER
_OPTIMIZER = re.compile(r"optimi[sz]er|(?:^|_)(?:opt|optim|tx)(?:$|_|\d)", re.IGNORECASE)


class Tells(enum.IntEnum):
    NO = 0
    MAYBE = 1
    """It depends on types or keys, which a run shows."""
    YES = 2
    """It writes to a container, perhaps in a branch that a run does not take."""


class Uses(NamedTuple):
    tells: Tells
    callees: list[ast.expr]
    """What it hands an argument to, or takes its result from."""


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def uses(function: Function, *, is_self_given: bool) -> Uses:
    """The functions nested in it count as part of it."""
    nodes = list(ast.walk(function))
    bindings = [binding for node in nodes for binding in _bindings(node)]
    given = _Given(nodes)
    given.names -= {"cls"} if is_self_given else {"cls", "self"}
    while new := {name for name, value in bindings if given.has(value)} - given.names:
        given.names |= new
    results = list(_results(nodes, bindings))
    calls = [node for node in nodes if isinstance(node, ast.Call) and given.reaches(node)]
    calls += [node for node in results if isinstance(node, ast.Call)]
    is_unsorted = any(map(_may_be_unsorted, results)) or _fills_result(nodes, results)
    rebound = {name for name, value in bindings if not given.has(value)}
    is_returned = any(given.may_be_dict(r) and last_name(r) not in rebound for r in results)
    tells = max([*map(given.use, nodes), Tells(is_unsorted or is_returned)])
    return Uses(tells, [call.func for call in calls])


class _Given:
    """The names that may hold an argument, or a part of one."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        parameters = [node for node in nodes if isinstance(node, ast.arg)]
        self.names = {parameter.arg for parameter in parameters}
        self._tuples = {n.vararg.arg for n in nodes if isinstance(n, ast.arguments) and n.vararg}
        self._no_containers = {
            parameter.arg
            for parameter in parameters
            if isinstance(annotation := parameter.annotation, ast.Attribute)
            and last_name(annotation.value) in ("jax", "jnp", "nnx")
            and annotation.attr != "State"
        }

    def has(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return name in self.names
            case ast.Subscript(whole) | ast.Attribute(whole) | ast.Starred(whole):
                return self.has(whole)
            case ast.Call(ast.Attribute(whole, method)):
                return method in _GIVES_PARTS and self.has(whole)
            case ast.Call(ast.Name(name)):
                return name in _PASSES_PARTS and self.is_passed(node)
            case ast.Tuple(parts) | ast.BoolOp(values=parts):
                return any(map(self.has, parts))
            case ast.IfExp(_, first, second):
                return self.has(first) or self.has(second)
            case ast.Dict(keys, values):
                return any(not key and self.has(v) for key, v in zip(keys, values, strict=True))
        return False

    def is_passed(self, call: ast.Call) -> bool:
        return any(map(self.has, [*call.args, *(keyword.value for keyword in call.keywords)]))

    def reaches(self, call: ast.Call) -> bool:
        """As an argument, or as the object whose method is called."""
        is_method = isinstance(call.func, ast.Attribute) and self.may_be_dict(call.func.value)
        return is_method or self.is_passed(call)

    def may_be_dict(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(name) if name in self._tuples | self._no_containers:
                return False
            case ast.Attribute(_, name) if name == "shape" or name in VALUE_NAMES:
                return False
            case ast.Subscript(_, ast.Slice() | ast.Tuple()):
                return False
            case ast.Tuple() | ast.Starred():
                return False
        return self.has(node)

    def use(self, node: ast.AST) -> Tells:
        match node:
            case ast.Subscript(whole, key, ast.Store() | ast.Del()) if self.has(whole):
                constant = key.value if isinstance(key, ast.Constant) else None
                if constant is not Ellipsis and last_name(whole) != "value":
                    return Tells.YES if isinstance(constant, str) else Tells.MAYBE
            case ast.Attribute(whole, name, ast.Store() | ast.Del()) if self.has(whole):
                return Tells(name not in VALUE_NAMES)
            case ast.AugAssign(target, ast.Add() | ast.BitOr(), value) if self.may_be_dict(target):
                return Tells(not isinstance(value, ast.Constant))
            case ast.Call(ast.Attribute(whole, method), args) if self.may_be_dict(whole):
                if method == "update":  # also the method of an optimizer and of a metric
                    return Tells(len(args) < 2 and not _OPTIMIZER.search(last_name(whole)))
                if method in _WRITES:
                    return Tells.YES
                return Tells(method in _SEES_ORDER or method in ("popleft", "reverse", "sort"))
            case ast.For(iter=whole) | ast.comprehension(iter=whole) | ast.Starred(whole):
                return Tells(self.may_be_dict(whole))
            case ast.Call(ast.Name(name), args) if name in _SEE_ORDER:
                return Tells(any(map(self.may_be_dict, args)))
        return Tells.NO


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Each name that the node binds, with the whole of the value that it takes a part of."""
    match node:
        case ast.Assign(targets, value):
            pass
        case (
            ast.AnnAssign(target, value=ast.expr() as value)
            | ast.NamedExpr(target, value)
            | ast.For(target, value)
            | ast.comprehension(target, value)
        ):
            targets = [target]
        case _:
            return
    for name in (part for whole in targets for part in ast.walk(whole)):
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
            yield name.id, value


def _results(nodes: list[ast.AST], bindings: list[tuple[str, ast.expr]]) -> Iterator[ast.expr]:
    """The expressions whose values may be returned, alone or in a container."""
    pending = [node.body for node in nodes if isinstance(node, ast.Lambda)]
    pending += [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    seen = set()
    while pending:
        yield (node := pending.pop())
        match node:
            case ast.Name(name) if name not in seen:
                seen.add(name)
                pending += (value for bound, value in bindings if bound == name)
            case ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts):
                pending += parts
            case ast.IfExp(_, first, second):
                pending += (first, second)


def _may_be_unsorted(node: ast.expr) -> bool:
    keys: list[object]
    match node:
        case ast.Dict():
            keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
        case ast.Call(ast.Name("dict"), args, keywords):
            keys = [*args, *(keyword.arg for keyword in keywords)]
        case ast.BinOp(left, ast.BitOr(), right):
            return not isinstance(left, ast.Compare) and not isinstance(right, ast.Compare)
        case _:
            return isinstance(node, ast.DictComp)
    return keys != sorted(key for key in keys if isinstance(key, str))


def _fills_result(nodes: list[ast.AST], results: list[ast.expr]) -> bool:
    has_dict = any(isinstance(node, ast.Dict | ast.Call) for node in results)
    names = {node.id for node in results if has_dict and isinstance(node, ast.Name)}
    for node in nodes:
        match node:
            case ast.Subscript(ast.Name(name), ctx=ast.Store()) | ast.Attribute(
                ast.Name(name), "update" | "setdefault"
            ) if name in names:
                return True
    return False
