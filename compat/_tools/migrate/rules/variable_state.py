"""From Flax 0.11 `VariableState` is an alias of `Variable`, with another constructor."""

import ast
import re

from compat._tools.findings.codes import Code, Severity
from compat._tools.flax_options import FUNCTION_PARAMETERS
from compat._tools.migrate.editing.edits import Edit, insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import VARIABLE_CLASSES, is_target
from compat._tools.syntax.positions import Span
from compat._tools.syntax.scopes import Symbol
from compat._tools.syntax.source import Reference, Source, remembered

_LIKE_A_STATE = re.compile(r"state|params|grads")


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    for node in source.api_references:
        # The alias still resolves, so an annotation does no harm.
        if source.nnx_name(node) == "VariableState" and not inference.is_annotation(source, node):
            _use_of_class(rewrite, node)
    for method in source.attributes("state", "to_variable"):
        call = inference.call_of(source, method)
        if not call or method.attr in inference.function_names(source) or rewrite.is_ignored(call):
            continue
        if method.attr == "to_variable" and not any(source.paths(method)):
            rewrite.replace_suffix(call, method.value, rewrite.compat_name("to_variable", call))
            fix = "use compat.to_variable"
        elif inference.is_subclass(source, method.value, VARIABLE_CLASSES):
            suffix = Span(source.outer_span(method.value).end, source.span(method).end)
            rewrite.edits += [Edit(suffix, ""), insertion(source.span(call).end, ".to_state()")]
            fix = "make the Variable, and call its to_state()"
        else:
            continue
        problem = f"from Flax 0.11, {method.attr}() is gone"
        rewrite.note(method, Code.VARIABLE_STATE, problem, fix, is_mended=True)
    if rewrite.written_for.copies_state is not False:
        _note_leaf_tests(rewrite)
        _note_leaf_writes(rewrite)


def _note_leaf_tests(rewrite: Rewrite) -> None:
    source = rewrite.source
    for call in inference.calls_named(source, "isinstance"):
        if not (tested := inference.tested_for_variable(source, call)):
            continue
        # Newer code is full of such an `is_leaf`, and means it.
        keywords = (node.arg for node in source.ancestors(call) if isinstance(node, ast.keyword))
        stops_a_walk = rewrite.written_for.copies_state and "is_leaf" in keywords
        if stops_a_walk or _may_be_leaf(source, tested):
            problem = "only from Flax 0.11 does this test hold for the leaves of a State"
            fix = "if it can meet a State, check that the other branch is not needed"
            rewrite.note(call, Code.VARIABLE_STATE, problem, fix, severity=Severity.CHANGES_NUMBERS)


def _note_leaf_writes(rewrite: Rewrite) -> None:
    """Where a transform ran, the audit has these as NC170."""
    source, evidence = rewrite.source, rewrite.evidence
    transformed = {
        site.decorated or inference.definition(source, site.arguments.values[0])
        for site in rewrite.sites
        if site.name in FUNCTION_PARAMETERS and (site.decorated or site.arguments.values)
        if not (evidence and evidence.transform_runs(site))
    }
    for node in filter(is_target, source.attributes("value")):
        if not transformed.isdisjoint(source.ancestors(node)) and _may_be_leaf(source, node.value):
            problem = "if this State is an argument, from Flax 0.11 the write reaches the caller"
            fix = "write to a copy, such as jax.tree.map(lambda x: x, state)"
            rewrite.note(node, Code.VARIABLE_STATE, problem, fix, severity=Severity.CHANGES_NUMBERS)


def _may_be_leaf(source: Source, node: ast.expr) -> bool:
    """An item of what is named or made like a State, or the target of a loop over such a thing."""
    root = node
    while isinstance(root, ast.Subscript | ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        return False
    symbol = source.symbol(root)
    if root is node:
        return symbol is not None and _loops_over_a_state(source, symbol)
    first = symbol.bindings[0].node if symbol else None
    annotation = first.annotation if isinstance(first, ast.arg) else None
    is_annotated = annotation is not None and source.nnx_name(annotation) == "State"
    is_indexed = isinstance(source.parent(root), ast.Subscript)
    return is_annotated or (is_indexed and _LIKE_A_STATE.search(root.id) is not None)


@remembered
def _loops_over_a_state(source: Source, symbol: Symbol) -> bool:
    for binding in symbol.bindings:
        loop = next(n for n in source.ancestors(binding.node) if not isinstance(n, ast.Tuple))
        if not isinstance(loop, ast.For | ast.comprehension) or not is_target(binding.node):
            continue
        if _LIKE_A_STATE.search(source.text(loop.iter)):
            return True
    return False


def _use_of_class(rewrite: Rewrite, node: Reference) -> None:
    arguments = Arguments.of(inference.call_of(rewrite.source, node))
    takes_type = len(arguments.positional) + len(arguments.named.keys() & {"type", "value"}) > 1
    if takes_type and not rewrite.is_ignored(node):
        rewrite.move(node, "state_leaf")
        rewrite.note(node, Code.VARIABLE_STATE, fix="use compat.state_leaf", is_mended=True)
    elif _is_type_test(rewrite.source, node):
        problem = "from Flax 0.11 this test holds for every Variable, and from 0.12.1 it warns"
        fix = "once on that Flax, test for nnx.Variable"
        rewrite.note(node, Code.VARIABLE_STATE, problem, fix, severity=Severity.ADVICE)
    else:
        rewrite.note(node, Code.VARIABLE_STATE)


def _is_type_test(source: Source, node: Reference) -> bool:
    call = source.enclosing(node, ast.Call)
    is_bare = not isinstance(source.parent(node), ast.Attribute)
    return is_bare and call is not None and source.is_surely(call.func, "builtins.isinstance")
