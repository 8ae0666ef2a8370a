"""A `Dropout` keeps drawing from the caller's `Rngs`, where later Flax releases would fork it.

Forking takes a key from the stream, so it changes the masks and every weight that is drawn later.
"""

import re

import libcst as cst

from compat._tools.codes import Code
from compat._tools.migrate import inference
from compat._tools.migrate.edits import Edit, insertion
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.source import Position, Span


def apply(rewrite: Rewrite) -> None:
    source, evidence = rewrite.source, rewrite.evidence
    if evidence is None or evidence.report.environment.flax_copies_state:
        _note_reseeds(rewrite)
    if evidence is None:
        return
    for record in evidence.report.rng_layers:
        if record.file != evidence.file:
            continue
        calls = [
            call
            for call in source.nodes(cst.Call)
            if record.covers(evidence.file, *source.name_position(call.func))
            and source.nnx_name(call.func) == record.class_name == "Dropout"
        ]
        if not (len(calls) == 1 and _attach_afterwards(rewrite, calls[0])):
            name, position = record.class_name, Position(record.line, (record.column or 1) - 1)
            problem = f"from Flax 0.11, {name} forks its Rngs, which changes the random numbers"
            rewrite.note_at(position, Code.LAYER_RNGS, problem)


def _note_reseeds(rewrite: Rewrite) -> None:
    for site in rewrite.sites:
        if site.name == "reseed" and rewrite.is_moved(site):
            problem = "reseed now draws a key from the seed, where Flax 0.10 took the seed itself"
            fix = "accept the new random numbers, or pass policy=lambda *_: jax.random.key(SEED)"
            rewrite.note(site.node, Code.LAYER_RNGS, problem, fix)


def _attach_afterwards(rewrite: Rewrite, call: cst.Call) -> bool:
    """`x = Dropout(rate, rngs=r)` becomes `x = Dropout(rate)` and `x.rngs = compat.data(r)`."""
    source = rewrite.source
    target = inference.assigned_target(source, call)
    at = next((i for i, a in enumerate(call.args) if a.keyword and a.keyword.value == "rngs"), -1)
    line = source.enclosing(call, cst.SimpleStatementLine)
    if at < 0 or len(call.args) < 2 or target is None or line is None:
        return False
    if len(line.body) > 1 or rewrite.is_ignored(call):
        return False
    rngs = call.args[at].value
    if at:
        removed = Span(source.outer_span(call.args[at - 1].value).end, source.outer_span(rngs).end)
    else:
        removed = Span(source.span(call.args[0]).start, source.span(call.args[1]).start)
    comments = (source.span(comment).start for comment in source.nodes(cst.Comment))
    has_comment = any(removed.start < comment < removed.end for comment in comments)
    can_wait = _is_dotted_name(rngs) or at == len(call.args) - 1
    reads_target = re.search(rf"(?<![\w.]){re.escape(source.text(target))}\b", source.text(rngs))
    if has_comment or reads_target or not (_is_dotted_name(target) and can_wait):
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
