"""Report what has changed for a Variable, where the source only suggests that this is one."""

import libcst as cst

from compat._tools.api_names import VALUE_NAMES
from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference

_OF_LAYERS = {"bias", "embedding", "kernel", "lora_a", "lora_b", "mean", "scale", "var"}
_NO_MODULES = ("args", "cfg", "config", "self")


def note(rewrite: Rewrite, held: set[str], settled: set[cst.CSTNode]) -> None:
    """`held` are the attributes that this file's modules assign a Variable."""
    source, doubts = rewrite.source, _Doubts(rewrite, held)
    if not rewrite.evidence:
        for statement in source.nodes(cst.AugAssign):
            if statement not in settled:
                _note_operator(rewrite, doubts, statement.target)
        for assignment in source.nodes(cst.AssignTarget):
            if isinstance(target := assignment.target, cst.Attribute) and target not in settled:
                _note_metadata(rewrite, doubts, target)
    release = rewrite.written_for.release
    if not release or release < (0, 12, 1):
        for comparison in source.nodes(cst.Comparison):
            _note_equality(rewrite, doubts, comparison)


def _note_operator(rewrite: Rewrite, doubts: "_Doubts", target: cst.BaseExpression) -> None:
    if doubts.may_be_variable(target):
        text = rewrite.source.text(target)
        problem = f"if {text} is a Variable, an in-place operator on it raises from Flax 0.12"
        rewrite.note(target, Code.VARIABLE_ACCESS, problem, f"apply it to {text}.value")


def _note_metadata(rewrite: Rewrite, doubts: "_Doubts", target: cst.Attribute) -> None:
    name = target.attr.value
    if name not in VALUE_NAMES and doubts.may_be_variable(target.value):
        text = rewrite.source.text(target.value)
        problem = f"if {text} is a Variable, assigning its metadata raises from Flax 0.12.1"
        fix = f"call compat.set_metadata({text}, {name}=...)"
        rewrite.note(target, Code.VARIABLE_ACCESS, problem, fix)


def _note_equality(rewrite: Rewrite, doubts: "_Doubts", comparison: cst.Comparison) -> None:
    first = comparison.comparisons[0]
    if isinstance(first.operator, cst.Equal | cst.NotEqual):
        for side in filter(doubts.may_be_variable, (comparison.left, first.comparator)):
            text = rewrite.source.text(side)
            problem = f"if {text} is a Variable, from Flax 0.12.1 == and != compare its elements"
            fix = f"compare {text}.value, or use `is` for the same Variable"
            severity = Severity.CHANGES_NUMBERS
            rewrite.note(side, Code.VARIABLE_ACCESS, problem, fix, severity=severity)


class _Doubts:
    def __init__(self, rewrite: Rewrite, held: set[str]) -> None:
        self._source, self._neighbours, self._held = rewrite.source, rewrite.neighbours, held
        self._containers = set()
        """The names of the lists and dicts that are written out with a Variable in them."""
        names = map(self._source.nnx_name, self._source.imported_names)
        self._has_classes = not inference.VARIABLE_CLASSES.isdisjoint(names)
        for call in self._source.nodes(cst.Call) if self._has_classes else ():
            item = self._source.parent(call)
            is_item = isinstance(item, cst.Element | cst.DictElement | cst.ListComp | cst.DictComp)
            if is_item and self._is_variable(call):
                whole = item if isinstance(item, cst.BaseExpression) else self._source.parent(item)
                target = inference.assigned_target(self._source, whole)
                self._containers.add(inference.last_name(target))
        self._containers.discard(None)

    def _is_variable(self, node: cst.CSTNode) -> bool:
        return inference.is_instance(self._source, node, inference.VARIABLE_CLASSES)

    def may_be_variable(self, node: cst.BaseExpression) -> bool:
        if isinstance(node, cst.Subscript):
            is_item = not isinstance(node.value, cst.Subscript)
            return is_item and inference.last_name(node) in self._containers
        if isinstance(node, cst.Name):
            return self._has_classes and (self._is_variable(node) or self._is_made_or_tested(node))
        if not isinstance(node, cst.Attribute):
            return False
        name, owner = node.attr.value, inference.last_name(node.value)
        if owner == "self":
            return name in self._held
        is_known = name in self._held or self._neighbours.may_be_variable(name)
        return owner not in _NO_MODULES and (is_known or name in _OF_LAYERS)

    def _is_made_or_tested(self, name: cst.Name) -> bool:
        """For a name with several bindings, as that of `name += x` always has."""
        source = self._source
        for binding in source.scope(name)[name.value]:
            node = getattr(binding, "node", None)
            made = inference.assigned_value(source, node) if isinstance(node, cst.Name) else node
            if made and not isinstance(made, cst.Name) and self._is_variable(made):
                return True
        tests = (node.test for node in source.ancestors(name) if isinstance(node, cst.If))
        tested = (inference.tested_for_variable(source, test) for test in tests)
        return any(node and node.deep_equals(name) for node in tested)
