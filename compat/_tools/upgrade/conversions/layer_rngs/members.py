"""How a module stores what needs an `Rngs` at call time, and where it calls that."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.syntax import inference
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.conversions.layer_rngs.escapes import may_be_called

ADDING = ("append", "extend")
LISTS = ("List", "data", "list", "tuple")


class Member(NamedTuple):
    """A call in some `__init__` whose result the module keeps."""

    owner: ast.ClassDef
    attribute: str
    is_item: bool
    """Of a list, and not the attribute itself."""
    maker: ast.Call
    local: Symbol | None
    """The list in which it is collected first."""


def is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def method_of(project: Project, node: ast.AST) -> ast.FunctionDef | None:
    source = project.source_of(node)
    functions = (it for it in source.ancestors(node) if isinstance(it, ast.FunctionDef))
    return next((it for it in functions if isinstance(source.parent(it), ast.ClassDef)), None)


def as_member(project: Project, maker: ast.Call) -> Member | None:
    """A `Sequential` passes `rngs` on to its layers, so it counts as one of them."""
    source = project.source_of(maker)
    node: ast.AST = maker
    is_item, target, local = False, None, None
    while not isinstance(
        target := target or inference.assigned_target(source, node), ast.Attribute
    ):
        user = source.parent(node)
        match user:
            case _ if target:
                if local or not is_item or not (handing := _only_handing(source, target)):
                    return None
                user, local, target = handing, source.symbol(target), None
            case ast.List() | ast.Tuple() | ast.ListComp() | ast.GeneratorExp() if not is_item:
                is_item = True
            case ast.Call(function) if function is not node and last_name(function) == "Sequential":
                is_item = False
            case ast.Call(ast.Attribute(holder, "append")) if not is_item:
                is_item, target = True, holder
            case ast.Call(ast.Attribute(holder, "extend")) | ast.AugAssign(holder) if is_item:
                target = holder
            case ast.Call(function) if is_item and last_name(function) in LISTS:
                pass
            case ast.IfExp() | ast.Starred():
                pass
            case _:
                return None
        node = user
    method = source.enclosing(maker, ast.FunctionDef)
    owner = source.parent(method) if method and method.name == "__init__" else None
    if not (isinstance(owner, ast.ClassDef) and is_self(target.value)):
        return None
    return Member(owner, target.attr, is_item, maker, local)


def _only_handing(source: Source, local: ast.expr) -> ast.Name | None:
    """The one use of a local list, besides those that add to it."""
    symbol = source.symbol(local)
    reads = source.scopes.reads(symbol) if symbol else []
    found = [it for it in reads if getattr(source.parent(it), "attr", "") not in ADDING]
    return found[0] if len(found) == 1 else None


def calls_of_member(project: Project, member: Member, methods: set[str]) -> Iterator[ast.Call]:
    """Those of its `methods` that the owner makes. Raises Declined if others may make some."""
    heirs = subclasses(project, member.owner)
    for node in project.attributes(member.attribute):
        source = project.source_of(node)
        cls = source.enclosing(node, ast.ClassDef) if is_self(node.value) else None
        is_anothers = cls and cls not in heirs and _stores(source, cls, member.attribute)
        if cls is member.owner:
            for instance in () if is_target(node) else _instances(source, node, member.is_item):
                yield from _calls(project, instance, methods)
        elif is_anothers or source.imports(node):
            continue
        elif isinstance(inference.assigned_value(source, node), ast.Call | ast.Lambda):
            raise Declined(f"{project.quote(node)} may replace a module that would take an Rngs")
        elif not is_target(node) and may_be_called(project, node, methods):
            raise Declined(f"{project.quote(node)} may be called from outside its module")


def subclasses(project: Project, cls: ast.ClassDef) -> list[ast.ClassDef]:
    """By name, and with the class itself."""
    found = [cls]
    for base in found:
        classes = (it for source in project.sources(base.name) for it in source.nodes(ast.ClassDef))
        found += (it for it in classes if base.name in map(last_name, it.bases) and it not in found)
    return found


def _stores(source: Source, cls: ast.ClassDef, name: str) -> bool:
    return any(is_target(it) and source.is_within(it, cls) for it in source.attributes(name))


def _instances(source: Source, node: ast.expr, is_list: bool) -> Iterator[ast.expr]:
    """The expressions that are the member, or an item of it."""
    if not is_list:
        yield node
        return
    match user := source.parent(node):
        case ast.Subscript(_, index) if user.value is node:
            yield from _instances(source, user, isinstance(index, ast.Slice))
        case ast.Attribute(_, "append" | "extend") | ast.Call(ast.Name("len")):
            pass
        case ast.Call(ast.Name("reversed")):
            yield from _instances(source, user, True)
        case ast.Call(ast.Name("enumerate" | "zip" as name), given) if node in given:
            items = getattr(_loop_target(source, user), "elts", [])
            yield from _reads(
                source, user, items[1 if name == "enumerate" else given.index(node) :][:1]
            )
        case _:
            yield from _reads(source, node, [_loop_target(source, node)])


def _loop_target(source: Source, iterable: ast.expr) -> ast.expr | None:
    loop = source.parent(iterable)
    return (
        loop.target
        if isinstance(loop, ast.For | ast.comprehension) and loop.iter is iterable
        else None
    )


def _reads(
    source: Source, iterable: ast.expr, targets: list[ast.expr | None]
) -> Iterator[ast.expr]:
    """Of a loop's variable, within that loop."""
    symbol = source.symbol(targets[0]) if targets else None
    if symbol is None:
        raise Declined(f"`{ast.unparse(iterable)}` is not just indexed or looped over")
    loop = source.parent(iterable)
    for read in source.scopes.reads(symbol):
        if (
            isinstance(loop, ast.comprehension)
            or source.is_within(read, loop)
            or len(symbol.bindings) == 1
        ):
            yield read


def _calls(project: Project, instance: ast.expr, methods: set[str]) -> Iterator[ast.Call]:
    source, user = project.source_of(instance), project.parent(instance)
    is_method = isinstance(user, ast.Attribute) and user.attr in methods
    if call := inference.call_of(source, user if is_method else instance):
        if is_method or "__call__" in methods:
            yield call
    elif isinstance(user, ast.Attribute) and not is_method and user.attr not in ("layers", "rngs"):
        return
    elif not (isinstance(user, ast.Compare) or getattr(user, "test", None) is instance):
        raise Declined(
            f"{project.quote(instance)} is handed on, so not all of its calls are in sight"
        )
