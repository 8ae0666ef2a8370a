"""Report the lines that save or load state whose paths a later Flax may change."""

import ast

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import hazards, note_hazards
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import last_name
from compat._tools.syntax.source import Source, remembered

_FUNCTIONS = {
    "flax.serialization": {"to_bytes", "from_bytes", "msgpack_serialize", "msgpack_restore"},
    "flax.training.checkpoints": {"save_checkpoint", "restore_checkpoint"},
    "orbax.checkpoint": {"save_pytree", "load_pytree"},
}
_PROBLEM = (
    "if this state has an optimizer of Flax 0.10, a layer's Rngs or an absent bias, today's "
    "classes store it otherwise"
)


def apply(rewrite: Rewrite) -> None:
    source, evidence = rewrite.source, rewrite.evidence
    note_hazards(rewrite, Code.SAVED_STATE)
    if rewrite.written_for.copies_state is False or not _may_change(rewrite):
        return
    if not any(word in source.code for word in ("orbax", "serialization", "checkpoints")):
        return  # This spares most files a look at each call.
    seen = {hazard.line for hazard in hazards(rewrite, Code.SAVED_STATE)}
    if evidence:
        seen |= {save.line for save in evidence.own(evidence.report.stable_saves)}
    for call in source.unordered(ast.Call):
        if saves_or_loads(source, call):
            start, end = source.span(call)
            if seen.isdisjoint(range(start.line, end.line + 1)):
                rewrite.note(call.func, Code.SAVED_STATE, _PROBLEM)


def _may_change(rewrite: Rewrite) -> bool:
    if not rewrite.evidence:  # Linen's checkpoints stay as they are
        return any(map(rewrite.source.api_name, rewrite.source.api_references))
    report = rewrite.evidence.report
    has_hazard = any(hazard.code == Code.SAVED_STATE.id for hazard in report.hazards)
    return bool(report.optimizers or report.rng_layers) or has_hazard


def saves_or_loads(source: Source, call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute) and call.func.attr in ("save", "restore"):
        owner = call.func.value
        involved = (owner, *Arguments.of(call).values)
        return last_name(owner) in _checkpointers(source) or any(
            _is_orbax_call(source, node) for node in involved
        )
    return any(
        path.startswith(module) and path.rpartition(".")[2] in names
        for path in source.paths(call.func)
        for module, names in _FUNCTIONS.items()
    )


def _is_orbax_call(source: Source, node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and any(
        path.startswith("orbax.") for path in source.paths(node.func)
    )


@remembered
def _checkpointers(source: Source) -> set[str]:
    """The names that this file gives to what Orbax makes."""
    names = set()
    for maker in (call for call in source.unordered(ast.Call) if _is_orbax_call(source, call)):
        parent = source.parent(maker)
        entered = parent.optional_vars if isinstance(parent, ast.withitem) else None
        names.add(last_name(entered or inference.assigned_target(source, maker)))
    return set(filter(None, names))
