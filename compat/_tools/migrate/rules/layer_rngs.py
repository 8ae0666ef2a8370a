"""A `Dropout` keeps drawing from the caller's `Rngs`, where later Flax releases would fork it.

Forking takes a key from the stream, so it changes the masks and every weight that is drawn later.
"""

import libcst as cst

from compat._tools.codes import Code
from compat._tools.migrate import inference
from compat._tools.migrate.edits import Edit, insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.source import Position, Span


def apply(rewrite: Rewrite) -> None:
    source, evidence = rewrite.source, rewrite.evidence
    if evidence is None:
        return
    for call in source.nodes(cst.Call):
        records = evidence.at(evidence.report.rng_layers, *source.name_position(call.func))
        name = source.nnx_name(call.func)
        if not any(record.class_name == name for record in records):
            continue
        if name != "Dropout" or not _attach_afterwards(rewrite, call):
            problem = f"from Flax 0.11, {name} forks its Rngs, which changes the random numbers"
            rewrite.note(call.func, Code.LAYER_RNGS, problem)


def _attach_afterwards(rewrite: Rewrite, call: cst.Call) -> bool:
    """`x = Dropout(rate, rngs=r)` becomes `x = Dropout(rate)` and `x.rngs = compat.data(r)`."""
    source = rewrite.source
    target = inference.assigned_target(source, call)
    at = next((i for i, a in enumerate(call.args) if a.keyword and a.keyword.value == "rngs"), 0)
    line = source.enclosing(call, cst.SimpleStatementLine)
    if not at or target is None or line is None or len(line.body) > 1 or rewrite.is_ignored(call):
        return False
    rngs = call.args[at].value
    removed = Span(source.outer_span(call.args[at - 1].value).end, source.outer_span(rngs).end)
    comments = (source.span(comment).start for comment in source.nodes(cst.Comment))
    has_comment = any(removed.start < comment < removed.end for comment in comments)
    if has_comment or not (_is_dotted_name(target) and _is_dotted_name(rngs)):
        return False
    start, end = source.span(line.body[0])
    indent = source.lines[start.line - 1][: start.offset]
    data = f"{rewrite.imports.spell('compat', call)}.data({source.text(rngs)})"
    line_end = Position(end.line, len(source.lines[end.line - 1]))
    attach = insertion(line_end, f"\n{indent}{source.text(target)}.rngs = {data}")
    rewrite.edits += [Edit(removed, ""), attach]
    return True


def _is_dotted_name(node: cst.CSTNode) -> bool:
    """Evaluating one again, or later, has no effect."""
    while isinstance(node, cst.Attribute):
        node = node.value
    return isinstance(node, cst.Name)
