"""`v += x` and `v.name = x` on a Variable. The rewrite says `.value`, since `v[...] = x` fails on
early Flax 0.10."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from compat._tools.api_names import VALUE_NAMES
from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.variable_access import doubts
from compat._tools.syntax import inference
from compat._tools.syntax.inference import MODULE_CLASSES, VARIABLE_CLASSES
from compat._tools.syntax.positions import Position, Span
from compat._tools.syntax.source import Source, remembered


def apply(rewrite: Rewrite) -> None:
    source, evidence = rewrite.source, rewrite.evidence
    held = _held_variables(source)
    names = {node.attr for node in held}
    operators = [
        s
        for s in source.nodes(ast.AugAssign)
        if s.target in held or _is_held_by_module(source, s.target, names)
    ]
    assigned = list(_own_metadata(source))
    uses = list(evidence.own(evidence.report.variable_uses)) if evidence else []
    candidates = _candidates(source, {use.metadata for use in uses}) if uses else {}
    for use in uses:
        match candidates.get((use.metadata, use.line)):
            case [ast.Attribute() as target]:
                assigned.append(target)
            case [ast.AugAssign() as statement]:
                operators.append(statement)
            case _:
                rewrite.note(Position(use.line, 0), Code.VARIABLE_ACCESS)
    for statement in dict.fromkeys(operators):
        _operate_on_value(rewrite, statement)
    for target in dict.fromkeys(assigned):
        _set_metadata(rewrite, target)
    _note_values(rewrite, held)
    doubts.note(rewrite, names, {*operators, *assigned})


def _is_held_by_module(source: Source, target: ast.expr, names: set[str]) -> bool:
    """`net.count`, where `net` is surely a module."""
    if not isinstance(target, ast.Attribute) or target.attr not in names:
        return False
    return inference.is_instance(source, target.value, MODULE_CLASSES)


def _candidates(source: Source, metadata_names: set[str]) -> dict[tuple[str, int], list[ast.AST]]:
    """What an audited use may be, by the name that it assigns, if any, and by its line."""
    found: dict[tuple[str, int], list[ast.AST]] = defaultdict(list)
    for statement in source.nodes(ast.AugAssign):
        found["", statement.lineno].append(statement)
    for node in source.attributes(*metadata_names):
        if inference.assigned_value(source, node):
            found[node.attr, source.name_position(node).line].append(node)
    return found


def _makes_variable(source: Source, value: ast.AST | None) -> bool:
    return inference.is_instance(source, value, VARIABLE_CLASSES)


def _held_variables(source: Source) -> set[ast.Attribute]:
    """Each `self.name`, in a module class that assigns it a Variable."""
    return {
        node
        for nodes in inference.self_attributes(source).values()
        if any(_makes_variable(source, inference.assigned_value(source, node)) for node in nodes)
        for node in nodes
    }


def _operate_on_value(rewrite: Rewrite, statement: ast.AugAssign) -> None:
    source, target = rewrite.source, statement.target
    if rewrite.is_ignored(statement):
        return
    is_mended = isinstance(target, ast.Attribute) and _is_always_variable(source, target.attr)
    if is_mended:
        rewrite.edits.append(insertion(source.span(target).end, ".value"))
    name = source.text(target)
    problem = f"from Flax 0.12, an in-place operator on the Variable {name} raises"
    fix = f"apply it to {name}.value"
    rewrite.note(target, Code.VARIABLE_ACCESS, problem, fix, is_mended=is_mended)


@remembered
def _is_always_variable(source: Source, name: str) -> bool:
    """As far as this file shows. An array has no `.value`."""
    values = inference.values_of_attribute(source, name)
    of_modules = (v for v in values if not inference.is_in_class(source, v, VARIABLE_CLASSES))
    return all(_makes_variable(source, value) for value in of_modules)


def _own_metadata(source: Source) -> Iterator[ast.Attribute]:
    """`self.name = x` in a Variable's class, which has no property or slot that could take it."""
    for node in () if source.names("__slots__") else map(source.parent, source.names("self")):
        if (
            isinstance(node, ast.Attribute)
            and inference.assigned_value(source, node)
            and node.attr not in VALUE_NAMES
            and node.attr not in inference.function_names(source)
            and not node.attr.startswith("_")
            and inference.is_in_class(source, node, VARIABLE_CLASSES)
        ):
            yield node


def _set_metadata(rewrite: Rewrite, target: ast.Attribute) -> None:
    source = rewrite.source
    value = inference.assigned_value(source, target)
    assert value is not None
    if rewrite.is_ignored(target, value):
        return
    opening, closing = ("(", "))") if source.needs_parentheses(value) else ("", ")")
    (start, end), owner = source.outer_span(value), source.outer_span(target.value)
    function = rewrite.compat_name("set_metadata", target)
    rewrite.edits += [
        Edit(Span(source.outer_span(target).start, owner.start), f"{function}("),
        Edit(Span(owner.end, start), f", {target.attr}={opening}"),
        insertion(end, closing),
    ]
    rewrite.note(target, Code.VARIABLE_ACCESS, is_mended=True)


def _note_values(rewrite: Rewrite, held: set[ast.Attribute]) -> None:
    values = [
        use
        for use in rewrite.source.attributes("value")
        if isinstance(use.value, ast.Attribute)
        and use.value in held
        and not rewrite.is_ignored(use.value)
    ]
    if values:  # One note a file, since it only warns.
        problem = f"a Variable's .value still works on Flax 0.12, but warns ({len(values)} here)"
        fix = "once on Flax 0.12, use variable[...] for arrays, or get_value() and set_value()"
        rewrite.note(values[0], Code.VARIABLE_ACCESS, problem, fix, severity=Severity.ADVICE)
