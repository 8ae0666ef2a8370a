"""A module's plain list or dict of modules becomes `compat.List` or `compat.Dict`.

`compat.data` marks the container without replacing it. It serves where the type or the identity of
the original may matter.
"""

from collections.abc import Iterator

import libcst as cst

from compat._tools.findings.codes import Code
from compat._tools.findings.report import ContainerRecord
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.plain_container import contents, dataclass_fields
from compat._tools.syntax import inference
from compat._tools.syntax.source import Position, Source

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
    audited: dict[cst.Attribute, str] = {}
    for target, kind in _audited(rewrite):
        if isinstance(target, cst.AnnAssign):
            fields.append(target)
        else:
            audited[target] = kind if audited.get(target, kind) == kind else "other"
    for field in dict.fromkeys(fields):
        dataclass_fields.declare(rewrite, field)
    for target, kind in (kinds | audited).items():
        _wrap(rewrite, target, kind)


def _wrap(rewrite: Rewrite, target: cst.Attribute, kind: str) -> None:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    assert value is not None
    if rewrite.is_ignored(target, value) or _is_wrapped(source, value):
        return
    is_plain = _is_unshared(source, value) and _is_used_plainly(source, target.attr.value)
    if rewrite.neighbours.walks_modules or not is_plain:  # a walk yields `List` and `Dict` too
        kind = "other"
    opening = f"{rewrite.imports.spell('compat', target)}.{_WRAPPERS[kind]}("
    closing = ")"
    if isinstance(value, cst.Tuple) and not value.lpar:
        opening, closing = opening + "(", "))"
    rewrite.enclose(value, opening, closing)


def _is_wrapped(source: Source, value: cst.BaseExpression) -> bool:
    name = source.api_name(value.func) if isinstance(value, cst.Call) else None
    return name is not None and name[1] in _WRAPPERS.values()


def _audited(rewrite: Rewrite) -> Iterator[tuple[cst.Attribute | cst.AnnAssign, str]]:
    source, evidence = rewrite.source, rewrite.evidence
    if evidence is None:
        return
    for record in evidence.report.containers:
        if record.file != evidence.file:
            continue
        targets: list[cst.Attribute | cst.AnnAssign] = [
            node
            for node in source.nodes(cst.Attribute)
            if node.attr.value == record.attribute
            and record.covers(evidence.file, *source.name_position(node))
            and inference.assigned_value(source, node)
        ]
        targets += (
            field
            for _, field in dataclass_fields.declarations(source)
            if (source.text(field.target), source.span(field).start.line)
            == (record.attribute, record.line)
        )
        yield from ((target, record.kind) for target in targets)
        if not targets and not _extends_container(rewrite, record):
            problem = (
                f"{record.class_name}.{record.attribute} holds modules or arrays in a plain "
                "container, and this is no simple assignment"
            )
            rewrite.note_at(Position(record.line, 0), Code.PLAIN_CONTAINER, problem)


def _extends_container(rewrite: Rewrite, record: ContainerRecord) -> bool:
    """`self.xs += ...` needs nothing of its own once the first assignment is wrapped."""
    assert rewrite.evidence is not None
    same = (record.class_name, record.attribute)
    lines = {
        r.line for r in rewrite.evidence.report.containers if (r.class_name, r.attribute) == same
    }
    return len(lines) > 1 and any(
        rewrite.source.span(node).start.line == record.line
        for node in rewrite.source.nodes(cst.AugAssign)
    )


def _is_unshared(source: Source, value: cst.CSTNode | None) -> bool:
    """Whether nothing else can change the container later. `List` and `Dict` copy it."""
    if isinstance(value, cst.Name):
        binding = inference.sole_binding(source, value)
        display = inference.definition(source, value)
        if not binding or isinstance(display, cst.Name) or not _is_unshared(source, display):
            return False
        others = [access.node for access in binding.references if access.node is not value]
        return (
            inference.is_local(binding)
            and not any(isinstance(a, cst.For | cst.While) for a in source.ancestors(value))
            and all(
                source.scope(use) is binding.scope
                and source.span(use) < source.span(value)
                and _is_plain_use(source, use)
                for use in others
            )
        )
    if isinstance(value, cst.Call):
        return source.paths(value.func) in ({"builtins.list"}, {"builtins.dict"})
    return isinstance(value, cst.List | cst.ListComp | cst.Dict | cst.DictComp)


def _is_used_plainly(source: Source, attribute: str) -> bool:
    uses = (node for node in source.nodes(cst.Attribute) if node.attr.value == attribute)
    return all(_is_plain_use(source, use) for use in uses)


def _is_plain_use(source: Source, node: cst.CSTNode) -> bool:
    """Whether `List` and `Dict` do here what the builtins do. They are of other types."""
    use = source.parent(node)
    if isinstance(use, cst.Attribute):
        return use.attr.value in _SHARED_METHODS
    if isinstance(use, cst.Arg):
        call = source.parent(use)
        is_builtin = isinstance(call, cst.Call) and source.paths(call.func) & _SHARED_BUILTINS
        return bool(use.star or is_builtin)
    if isinstance(use, cst.ComparisonTarget):
        return isinstance(use.operator, cst.In | cst.NotIn)
    if isinstance(use, cst.AnnAssign):
        return use.target is node
    return isinstance(
        use, cst.AssignTarget | cst.Subscript | cst.For | cst.CompFor | cst.StarredElement | cst.If
    )
