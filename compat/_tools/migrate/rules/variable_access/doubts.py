"""Report what has changed for a Variable, where the source only suggests that this is one."""

import ast

from compat._tools.api_names import VALUE_NAMES
from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.inference import VARIABLE_CLASSES, last_name
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.source import Source, remembered

_OF_LAYERS = {"bias", "embedding", "kernel", "lora_a", "lora_b", "mean", "scale", "var"}
_NO_MODULES = ("args", "cfg", "config", "self")
_Container = ast.List | ast.Tuple | ast.Set | ast.Dict | ast.ListComp | ast.DictComp


def note(rewrite: Rewrite, held: set[str], settled: set[ast.AST]) -> None:
    """`held` are the attributes that this file's modules assign a Variable."""
    source, doubts = rewrite.source, _Doubts(rewrite, held)
    if not rewrite.evidence:
        for statement in source.nodes(ast.AugAssign):
            if statement not in settled:
                _note_operator(rewrite, doubts, statement.target)
        for target in (t for assign in source.nodes(ast.Assign) for t in assign.targets):
            if isinstance(target, ast.Attribute) and target not in settled:
                _note_metadata(rewrite, doubts, target)
    release = rewrite.written_for.release
    if not release or release < (0, 12, 1):
        for comparison in source.nodes(ast.Compare):
            _note_equality(rewrite, doubts, comparison)


def _note_operator(rewrite: Rewrite, doubts: "_Doubts", target: ast.expr) -> None:
    if doubts.may_be_variable(target):
        text = rewrite.source.text(target)
        problem = f"if {text} is a Variable, an in-place operator on it raises from Flax 0.12"
        rewrite.note(target, Code.VARIABLE_ACCESS, problem, f"apply it to {text}.value")


def _note_metadata(rewrite: Rewrite, doubts: "_Doubts", target: ast.Attribute) -> None:
    name = target.attr
    if name not in VALUE_NAMES and doubts.may_be_variable(target.value):
        text = rewrite.source.text(target.value)
        problem = f"if {text} is a Variable, assigning its metadata raises from Flax 0.12.1"
        fix = f"call compat.set_metadata({text}, {name}=...)"
        rewrite.note(target, Code.VARIABLE_ACCESS, problem, fix)


def _note_equality(rewrite: Rewrite, doubts: "_Doubts", comparison: ast.Compare) -> None:
    if isinstance(comparison.ops[0], ast.Eq | ast.NotEq):
        for side in filter(doubts.may_be_variable, (comparison.left, comparison.comparators[0])):
            text = rewrite.source.text(side)
            problem = f"if {text} is a Variable, from Flax 0.12.1 == and != compare its elements"
            fix = f"compare {text}.value, or use `is` for the same Variable"
            severity = Severity.CHANGES_NUMBERS
            rewrite.note(side, Code.VARIABLE_ACCESS, problem, fix, severity=severity)


class _Doubts:
    def __init__(self, rewrite: Rewrite, held: set[str]) -> None:
        self._source = source = rewrite.source
        self._neighbours, self._held = rewrite.neighbours, held
        self._containers: set[str | None] = set()
        """The names of the lists and dicts that are written out with a Variable in them."""
        names = map(source.nnx_name, source.api_references)
        self._has_classes = not VARIABLE_CLASSES.isdisjoint(names)
        for call in source.unordered(ast.Call) if self._has_classes else ():
            whole = source.parent(call)
            if isinstance(whole, _Container) and inference.is_instance(
                source, call, VARIABLE_CLASSES
            ):
                self._containers.add(last_name(inference.assigned_target(source, whole)))
        self._containers.discard(None)

    def may_be_variable(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Subscript):
            return not isinstance(node.value, ast.Subscript) and last_name(node) in self._containers
        if isinstance(node, ast.Name):
            return self._has_classes and self._is_made_or_tested(node)
        if not isinstance(node, ast.Attribute):
            return False
        name, owner = node.attr, last_name(node.value)
        if owner == "self":
            return name in self._held
        is_known = name in self._held or self._neighbours.may_be_variable(name)
        return owner not in _NO_MODULES and (is_known or name in _OF_LAYERS)

    def _is_made_or_tested(self, name: ast.Name) -> bool:
        source = self._source
        if (symbol := source.symbol(name)) and _is_ever_variable(source, symbol):
            return True
        tests = (node.test for node in source.ancestors(name) if isinstance(node, ast.If))
        tested = (inference.tested_for_variable(source, test) for test in tests)
        return any(isinstance(node, ast.Name) and node.id == name.id for node in tested)


@remembered
def _is_ever_variable(source: Source, symbol: Symbol) -> bool:
    """A name may have several bindings, as that of `name += x` always has."""
    nodes = (binding.node for binding in symbol.bindings)
    values = (inference.assigned_value(source, n) if isinstance(n, ast.Name) else n for n in nodes)
    made = (value for value in values if not isinstance(value, ast.Name))
    return any(inference.is_instance(source, value, VARIABLE_CLASSES) for value in made)
