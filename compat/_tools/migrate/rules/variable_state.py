"""From Flax 0.11 `VariableState` is an alias of `Variable`, with another constructor."""

import re

import libcst as cst

from compat._tools.findings.codes import Code, Severity
from compat._tools.flax_options import FUNCTION_PARAMETERS
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.sites import imported_references, is_target
from compat._tools.syntax.source import Source, Span

_LIKE_A_STATE = re.compile(r"state|params|grads")


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    for node in imported_references(source):
        # The alias still resolves, so an annotation does no harm.
        if source.nnx_name(node) == "VariableState" and not source.enclosing(node, cst.Annotation):
            _use_of_class(rewrite, node)
    own_methods = {function.name.value for function in source.nodes(cst.FunctionDef)}
    for method in source.nodes(cst.Attribute):
        name = method.attr.value
        call = inference.call_of(source, method) if name in ("state", "to_variable") else None
        if call is None or name in own_methods or rewrite.is_ignored(call):
            continue
        if name == "to_variable" and not any(source.paths(method)):
            function = f"{rewrite.imports.spell('compat', method.attr)}.to_variable"
            rewrite.replace_suffix(call, method.value, function)
        elif inference.is_subclass(source, method.value, inference.VARIABLE_CLASSES):
            suffix = Span(source.outer_span(method.value).end, source.span(method).end)
            rewrite.edits += [Edit(suffix, ""), insertion(source.span(call).end, ".to_state()")]
    if rewrite.written_for.copies_state is not False:
        _note_leaf_tests(rewrite)
        _note_leaf_writes(rewrite)


def _note_leaf_tests(rewrite: Rewrite) -> None:
    source = rewrite.source
    for call in source.nodes(cst.Call):
        if not (tested := inference.tested_for_variable(source, call)):
            continue
        # Newer code is full of such an `is_leaf`, and means it.
        stops_a_walk = rewrite.written_for.copies_state and _is_is_leaf(source, call)
        if stops_a_walk or _may_be_leaf(source, tested):
            problem = "only from Flax 0.11 does this test hold for the leaves of a State"
            fix = "if it can meet a State, check that the other branch is not needed"
            rewrite.note(call, Code.VARIABLE_STATE, problem, fix, severity=Severity.CHANGES_NUMBERS)


def _note_leaf_writes(rewrite: Rewrite) -> None:
    """Where a transform ran, the audit has these as NC170."""
    source, evidence = rewrite.source, rewrite.evidence
    transformed = {
        site.decorated or inference.definition(source, site.arguments[0].value)
        for site in rewrite.sites
        if site.name in FUNCTION_PARAMETERS and (site.decorated or site.arguments)
        if not (evidence and evidence.transform_runs(site))
    }
    for node in source.nodes(cst.Attribute):
        if node.attr.value != "value" or not is_target(source, node):
            continue
        if not transformed.isdisjoint(source.ancestors(node)) and _may_be_leaf(source, node.value):
            problem = "if this State is an argument, from Flax 0.11 the write reaches the caller"
            fix = "write to a copy, such as jax.tree.map(lambda x: x, state)"
            rewrite.note(node, Code.VARIABLE_STATE, problem, fix, severity=Severity.CHANGES_NUMBERS)


def _is_is_leaf(source: Source, call: cst.Call) -> bool:
    keywords = (node.keyword for node in source.ancestors(call) if isinstance(node, cst.Arg))
    return any(keyword and keyword.value == "is_leaf" for keyword in keywords)


def _may_be_leaf(source: Source, node: cst.BaseExpression) -> bool:
    """An item of what is named or made like a State, or the target of a loop over such a thing."""
    root = node
    while isinstance(root, cst.Subscript | cst.Attribute):
        root = root.value
    if not isinstance(root, cst.Name):
        return False
    bound = [getattr(binding, "node", None) for binding in source.bindings(root)]
    if root is not node:
        annotations = (b.annotation for b in bound if isinstance(b, cst.Param) and b.annotation)
        is_annotated = any(source.nnx_name(a.annotation) == "State" for a in annotations)
        is_indexed = isinstance(source.parent(root), cst.Subscript)
        return is_annotated or (is_indexed and _LIKE_A_STATE.search(root.value) is not None)
    for name in (name for name in bound if isinstance(name, cst.Name)):
        around = (n for n in source.ancestors(name) if not isinstance(n, cst.Element | cst.Tuple))
        loop = next(around)
        if isinstance(loop, cst.For | cst.CompFor) and _LIKE_A_STATE.search(source.text(loop.iter)):
            return True
    return False


def _use_of_class(rewrite: Rewrite, node: cst.Name | cst.Attribute) -> None:
    call = inference.call_of(rewrite.source, node)
    if call and _takes_type(call) and not rewrite.is_ignored(node):
        rewrite.move(node, "state_leaf")
    elif _is_type_test(rewrite.source, node):
        problem = "from Flax 0.11 this test holds for every Variable, and from 0.12.1 it warns"
        fix = "once on that Flax, test for nnx.Variable"
        rewrite.note(node, Code.VARIABLE_STATE, problem, fix, severity=Severity.ADVICE)
    else:
        rewrite.note(node, Code.VARIABLE_STATE)


def _takes_type(call: cst.Call) -> bool:
    keywords = (argument.keyword.value for argument in call.args if argument.keyword)
    return len(inference.positional(call.args)) + sum(k in ("type", "value") for k in keywords) > 1


def _is_type_test(source: Source, node: cst.CSTNode) -> bool:
    call = source.enclosing(node, cst.Call)
    is_bare = not isinstance(source.parent(node), cst.Attribute | cst.Call)
    return is_bare and call is not None and source.paths(call.func) == {"builtins.isinstance"}
