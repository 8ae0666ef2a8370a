"""A module's plain list or dict of modules becomes `compat.List` or `compat.Dict`.

`compat.data` marks the container without replacing it. It serves where the type or the identity of
the original may matter.
"""

from collections.abc import Iterator

import libcst as cst
from libcst import metadata

from compat._tools.codes import Code
from compat._tools.migrate import inference
from compat._tools.migrate.edits import insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.report import ContainerRecord
from compat._tools.source import Position, Source

_STATEFUL = inference.MODULE_CLASSES | inference.VARIABLE_CLASSES
_WRAPPERS = {"list": "List", "dict": "Dict", "other": "data"}
_LISTS = cst.List | cst.ListComp
_DICTS = cst.Dict | cst.DictComp
_CONTAINERS = _LISTS | _DICTS | cst.Tuple
_SHARED_METHODS = frozenset(
    {"append", "extend", "get", "insert", "items", "keys", "pop", "update", "values"}
)
_SHARED_BUILTINS = frozenset(
    f"builtins.{name}"
    for name in ("enumerate", "len", "list", "reversed", "sorted", "tuple", "zip")
)


def apply(rewrite: Rewrite) -> None:
    kinds = dict(_proved(rewrite))
    audited: dict[cst.Attribute, str] = {}
    for target, kind in _audited(rewrite):
        audited[target] = kind if audited.get(target, kind) == kind else "other"
    for target, kind in (kinds | audited).items():
        _wrap(rewrite, target, kind)


def _wrap(rewrite: Rewrite, target: cst.Attribute, kind: str) -> None:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    assert value is not None
    if rewrite.is_ignored(target, value) or _is_wrapped(source, value):
        return
    if not (_is_unshared(source, value) and _is_used_plainly(source, target.attr.value)):
        kind = "other"
    opening = f"{rewrite.imports.spell('compat', target)}.{_WRAPPERS[kind]}("
    closing = ")"
    if isinstance(value, cst.Tuple) and not value.lpar:
        opening, closing = opening + "(", "))"
    start, end = source.outer_span(value)
    rewrite.edits += [insertion(start, opening), insertion(end, closing)]


def _is_wrapped(source: Source, value: cst.BaseExpression) -> bool:
    name = source.api_name(value.func) if isinstance(value, cst.Call) else None
    return name is not None and name[1] in _WRAPPERS.values()


def _audited(rewrite: Rewrite) -> Iterator[tuple[cst.Attribute, str]]:
    source, evidence = rewrite.source, rewrite.evidence
    if evidence is None:
        return
    for record in evidence.report.containers:
        if record.file != evidence.file:
            continue
        targets = [
            node
            for node in source.nodes(cst.Attribute)
            if node.attr.value == record.attribute
            and record.covers(evidence.file, *source.name_position(node))
            and inference.assigned_value(source, node)
        ]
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


def _proved(rewrite: Rewrite) -> Iterator[tuple[cst.Attribute, str]]:
    source = rewrite.source
    attributes = list(inference.self_attributes(source))
    for owner, target in attributes:
        value = inference.assigned_value(source, target)
        display = value and (inference.definition(source, value) or value)
        if value is None or not isinstance(display, _CONTAINERS):
            continue
        uses: list[cst.CSTNode] = [
            node for cls, node in attributes if cls is owner and node.attr.deep_equals(target.attr)
        ]
        if binding := inference.sole_binding(source, value):
            uses += [access.node for access in binding.references]
        entries = [*_entries(display), *(e for use in uses for e in _added_entries(source, use))]
        leaves = [leaf for _, item in entries for leaf in _leaves(item)]
        if any(inference.is_instance(source, leaf, _STATEFUL) for leaf in leaves):
            yield target, _kind(display, entries)
        elif any(map(_takes_rngs, leaves)) and not _is_audited(rewrite, target):
            problem = f"self.{target.attr.value} seems to hold modules; only an audit can tell"
            rewrite.note(target, Code.PLAIN_CONTAINER, problem)


def _is_audited(rewrite: Rewrite, target: cst.Attribute) -> bool:
    evidence = rewrite.evidence
    position = rewrite.source.name_position(target)
    return evidence is not None and bool(evidence.at(evidence.report.containers, *position))


_Entry = tuple[cst.BaseExpression | None, cst.BaseExpression]
"""An item's key, if it has one, and the item."""


def _entries(display: cst.CSTNode) -> list[_Entry]:
    if isinstance(display, cst.ListComp):
        return [(None, display.elt)]
    if isinstance(display, cst.DictComp):
        return [(display.key, display.value)]
    assert isinstance(display, cst.List | cst.Tuple | cst.Dict)
    return [(getattr(element, "key", None), element.value) for element in display.elements]


def _added_entries(source: Source, container: cst.CSTNode) -> list[_Entry]:
    """What `container.append(item)` or `container[key] = item` adds."""
    use = source.parent(container)
    if isinstance(use, cst.Attribute) and use.attr.value in ("append", "insert", "extend"):
        call = inference.call_of(source, use)
        item = call.args[-1].value if call and call.args else None
        if use.attr.value == "extend":
            return _entries(item) if isinstance(item, _CONTAINERS) else []
        return [(None, item)] if item else []
    if isinstance(use, cst.Subscript) and use.value is container:
        item, index = inference.assigned_value(source, use), use.slice[0].slice
        return [(index.value, item)] if item and isinstance(index, cst.Index) else []
    return []


def _leaves(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(node, cst.IfExp):
        return [*_leaves(node.body), *_leaves(node.orelse)]
    if isinstance(node, _CONTAINERS):
        return [leaf for _, item in _entries(node) for leaf in _leaves(item)]
    return [node]


def _kind(display: cst.CSTNode, entries: list[_Entry]) -> str:
    if any(isinstance(item, _CONTAINERS) for _, item in entries):
        return "other"
    if isinstance(display, _DICTS):
        named = all(isinstance(key, cst.SimpleString | cst.FormattedString) for key, _ in entries)
        return "dict" if named else "other"
    return "list" if isinstance(display, _LISTS) else "other"


def _takes_rngs(node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Call) and any(
        isinstance(name, cst.Name) and name.value == "rngs"
        for argument in node.args
        for name in (argument.keyword, argument.value)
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
            isinstance(binding.scope, metadata.FunctionScope)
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
    return isinstance(value, _LISTS | _DICTS)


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
