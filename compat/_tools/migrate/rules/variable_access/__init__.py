"""`v += x` and `v.name = x` on a Variable. The rewrite says `.value`, since `v[...] = x` fails on
early Flax 0.10."""

from collections import defaultdict
from collections.abc import Iterator

import libcst as cst

from compat._tools.api_names import VALUE_NAMES
from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.variable_access import doubts
from compat._tools.syntax import inference
from compat._tools.syntax.source import Position, Source, Span


def apply(rewrite: Rewrite) -> None:
    source, evidence = rewrite.source, rewrite.evidence
    held = _held_variables(source)
    operators = [s for s in source.nodes(cst.AugAssign) if s.target in held]
    operators += _through_other_names(source, {node.attr.value for node in held})
    assigned = [node for node in source.nodes(cst.Attribute) if _is_own_metadata(source, node)]
    uses = [u for u in evidence.report.variable_uses if u.file == evidence.file] if evidence else []
    candidates = _candidates(source, {use.metadata for use in uses}) if uses else {}
    for use in uses:
        match candidates.get((use.metadata or None, use.line)):
            case [cst.Attribute() as target]:
                assigned.append(target)
            case [cst.AugAssign() as statement]:
                operators.append(statement)
            case _:
                rewrite.note_at(Position(use.line, 0), Code.VARIABLE_ACCESS)
    for statement in dict.fromkeys(operators):
        _operate_on_value(rewrite, statement)
    for target in dict.fromkeys(assigned):
        _set_metadata(rewrite, target)
    _note_values(rewrite, held)
    doubts.note(rewrite, {node.attr.value for node in held}, {*operators, *assigned})


def _through_other_names(source: Source, held: set[str]) -> Iterator[cst.AugAssign]:
    """`net.count += 1`, where `net` is surely a module."""
    for statement in source.nodes(cst.AugAssign):
        target = statement.target
        if not isinstance(target, cst.Attribute) or target.attr.value not in held:
            continue
        if inference.is_instance(source, target.value, inference.MODULE_CLASSES):
            yield statement


def _candidates(
    source: Source, metadata_names: set[str | None]
) -> dict[tuple[str | None, int], list[cst.CSTNode]]:
    """What an audited use may be, by the name that it assigns, if any, and by its line."""
    found: dict[tuple[str | None, int], list[cst.CSTNode]] = defaultdict(list)
    for statement in source.nodes(cst.AugAssign):
        found[None, source.span(statement).start.line].append(statement)
    for node in source.nodes(cst.Attribute):
        if node.attr.value in metadata_names and inference.assigned_value(source, node):
            found[node.attr.value, source.name_position(node)[0]].append(node)
    return found


def _makes_variable(source: Source, value: cst.CSTNode | None) -> bool:
    return inference.is_instance(source, value, inference.VARIABLE_CLASSES)


def _held_variables(source: Source) -> dict[cst.Attribute, None]:
    """Each `self.name`, in a module class that assigns it a Variable."""
    attributes = list(inference.self_attributes(source))
    variables = {
        (owner, node.attr.value)
        for owner, node in attributes
        if _makes_variable(source, inference.assigned_value(source, node))
    }
    return {node: None for owner, node in attributes if (owner, node.attr.value) in variables}


def _operate_on_value(rewrite: Rewrite, statement: cst.AugAssign) -> None:
    source, target = rewrite.source, statement.target
    if rewrite.is_ignored(statement):
        return
    if isinstance(target, cst.Attribute) and _is_always_variable(source, target):
        rewrite.edits.append(insertion(source.span(target).end, ".value"))
    else:
        name = source.text(target)
        problem = f"from Flax 0.12, an in-place operator on the Variable {name} raises"
        rewrite.note(target, Code.VARIABLE_ACCESS, problem, f"apply it to {name}.value")


def _is_always_variable(source: Source, target: cst.Attribute) -> bool:
    """As far as this file shows. An array has no `.value`."""
    alike = (node for node in source.nodes(cst.Attribute) if node.attr.deep_equals(target.attr))
    values = filter(None, (inference.assigned_value(source, node) for node in alike))
    return all(_makes_variable(source, value) for value in values)


def _is_own_metadata(source: Source, node: cst.Attribute) -> bool:
    """`self.name = x` in a Variable's class, which has no property or slot that could take it."""
    name = node.attr.value
    if not isinstance(node.value, cst.Name) or node.value.value != "self":
        return False
    if name in VALUE_NAMES or name.startswith("_") or not inference.assigned_value(source, node):
        return False
    owner = source.enclosing(node, cst.ClassDef)
    if not owner or not inference.is_subclass(source, owner, inference.VARIABLE_CLASSES):
        return False
    is_property = any(function.name.value == name for function in source.nodes(cst.FunctionDef))
    return not is_property and not any(n.value == "__slots__" for n in source.nodes(cst.Name))


def _set_metadata(rewrite: Rewrite, target: cst.Attribute) -> None:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    assert value is not None
    if rewrite.is_ignored(target, value):
        return
    if isinstance(value, cst.Tuple | cst.Yield) and not value.lpar:
        opening, closing = "(", "))"
    else:
        opening, closing = "", ")"
    start, end = source.outer_span(value)
    function = f"{rewrite.imports.spell('compat', target.attr)}.set_metadata"
    middle = Span(source.outer_span(target.value).end, start)
    rewrite.edits += [
        insertion(source.span(target).start, f"{function}("),
        Edit(middle, f", {target.attr.value}={opening}"),
        insertion(end, closing),
    ]


def _note_values(rewrite: Rewrite, held: dict[cst.Attribute, None]) -> None:
    values = [
        use
        for node in held
        if isinstance(use := rewrite.source.parent(node), cst.Attribute)
        and use.attr.value == "value"
        and not rewrite.is_ignored(node)
    ]
    if values:  # One note a file, since it only warns.
        problem = f"a Variable's .value still works on Flax 0.12, but warns ({len(values)} here)"
        fix = "once on Flax 0.12, use variable[...] for arrays, or get_value() and set_value()"
        rewrite.note(values[0], Code.VARIABLE_ACCESS, problem, fix, severity=Severity.ADVICE)
