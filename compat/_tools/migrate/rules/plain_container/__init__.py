"""A module's plain list or dict of modules becomes `compat.List` or `compat.Dict`.

`compat.data` marks the container without replacing it. It serves where the type or the identity of
the original may matter.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from compat._tools.findings.codes import Code
from compat._tools.findings.report import ContainerRecord
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.plain_container import contents, dataclass_fields
from compat._tools.syntax import inference
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.positions import Position
from compat._tools.syntax.source import Source, remembered

_WRAPPERS = {"list": "List", "dict": "Dict", "other": "data"}
_SHARED_METHODS = frozenset(
    {"append", "extend", "get", "insert", "items", "keys", "pop", "update", "values"}
)
_SHARED_BUILTINS = frozenset(
    f"builtins.{name}"
    for name in ("enumerate", "len", "list", "reversed", "sorted", "tuple", "zip")
)


def apply(rewrite: Rewrite) -> None:
    kinds = dict(contents.proved(rewrite))
    fields = list(dataclass_fields.proved(rewrite))
    audited: dict[ast.Attribute, str] = {}
    for target, kind in _audited(rewrite):
        if isinstance(target, ast.AnnAssign):
            fields.append(target)
        else:
            audited[target] = kind if audited.get(target, kind) == kind else "other"
    for field in dict.fromkeys(fields):
        dataclass_fields.declare(rewrite, field)
    for target, kind in (kinds | audited).items():
        _wrap(rewrite, target, kind)


def _wrap(rewrite: Rewrite, target: ast.Attribute, kind: str) -> None:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    assert value is not None
    if rewrite.is_ignored(target, value) or _is_wrapped(source, value):
        return
    is_plain = _is_unshared(source, value) and _is_used_plainly(source, target.attr)
    if rewrite.neighbours.walks_modules or not is_plain:  # a walk yields `List` and `Dict` too
        kind = "other"
    rewrite.enclose(value, rewrite.compat_name(_WRAPPERS[kind], target))
    rewrite.note(target, Code.PLAIN_CONTAINER, is_mended=True)


def _is_wrapped(source: Source, value: ast.expr) -> bool:
    name = source.api_name(value.func) if isinstance(value, ast.Call) else None
    return name is not None and name[1] in _WRAPPERS.values()


def _audited(rewrite: Rewrite) -> Iterator[tuple[ast.Attribute | ast.AnnAssign, str]]:
    source, evidence = rewrite.source, rewrite.evidence
    if evidence is None:
        return
    targets: dict[ContainerRecord, list[ast.Attribute | ast.AnnAssign]] = defaultdict(list)
    for node in source.attributes(*{record.attribute for record in evidence.containers}):
        for record in evidence.containers.at(source.name_position(node)):
            if record.attribute == node.attr and inference.assigned_value(source, node):
                targets[record].append(node)
    fields = {(last_name(f.target), f.lineno): f for _, f in dataclass_fields.declarations(source)}
    # `self.xs += ...` needs nothing of its own once the first assignment is wrapped.
    extending = {statement.lineno for statement in source.unordered(ast.AugAssign)}
    lines = defaultdict(set)
    for record in evidence.report.containers:
        lines[record.class_name, record.attribute].add(record.line)
    for record in evidence.containers:
        found = [*targets[record], *filter(None, [fields.get((record.attribute, record.line))])]
        yield from ((target, record.kind) for target in found)
        extends = record.line in extending and len(lines[record.class_name, record.attribute]) > 1
        if not found and not extends:
            problem = (
                f"{record.class_name}.{record.attribute} holds modules or arrays in a plain "
                "container, and this is no simple assignment"
            )
            rewrite.note(Position(record.line, 0), Code.PLAIN_CONTAINER, problem)


def _is_unshared(source: Source, value: ast.AST | None) -> bool:
    """Whether nothing else can change the container later. `List` and `Dict` copy it."""
    if isinstance(value, ast.Name):
        symbol, display = inference.bound_once(source, value), inference.definition(source, value)
        if not symbol or isinstance(display, ast.Name) or not _is_unshared(source, display):
            return False
        return (
            isinstance(symbol.scope, ast.FunctionDef | ast.Lambda)
            and not inference.is_in_loop(source, value)
            and all(
                source.scopes.scope(read) is symbol.scope
                and source.span(read) < source.span(value)
                and _is_plain_use(source, read)
                for read in source.scopes.reads(symbol)
                if read is not value
            )
        )
    if isinstance(value, ast.Call):
        return source.is_surely(value.func, "builtins.list", "builtins.dict")
    return isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp)


@remembered
def _is_used_plainly(source: Source, attribute: str) -> bool:
    return all(_is_plain_use(source, use) for use in source.attributes(attribute))


def _is_plain_use(source: Source, node: ast.expr) -> bool:
    """Whether `List` and `Dict` do here what the builtins do. They are of other types."""
    match source.parent(node):
        case ast.Attribute(attr=method):
            return method in _SHARED_METHODS
        case ast.Call(function):
            return function is not node and bool(source.paths(function) & _SHARED_BUILTINS)
        case ast.keyword(name):
            return name is None
        case ast.Compare(_, operators, operands) if node in operands:
            return isinstance(operators[operands.index(node)], ast.In | ast.NotIn)
        case ast.Assign() | ast.AnnAssign():
            return is_target(node)
        case ast.Subscript(container) | ast.For(iter=container) | ast.comprehension(iter=container):
            return container is node
    return isinstance(source.parent(node), ast.Starred | ast.If)
