"""Report the lines that save or load state whose paths a later Flax may change."""

import libcst as cst

from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import _audited
from compat._tools.syntax import inference
from compat._tools.syntax.source import Source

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
    _audited.apply(rewrite, Code.SAVED_STATE)
    if rewrite.written_for.copies_state is False or not _may_change(rewrite):
        return
    seen = {hazard.line for hazard in _audited.audited(rewrite, Code.SAVED_STATE)}
    if evidence:
        seen |= {save.line for save in evidence.report.stable_saves if save.file == evidence.file}
    for call in source.nodes(cst.Call):
        if _saves_or_loads(source, call):
            start, end = source.span(call)
            if seen.isdisjoint(range(start.line, end.line + 1)):
                rewrite.note(call.func, Code.SAVED_STATE, _PROBLEM)


def _may_change(rewrite: Rewrite) -> bool:
    if not rewrite.evidence:  # Linen's checkpoints stay as they are
        return any(map(rewrite.source.api_name, rewrite.source.imported_names))
    report = rewrite.evidence.report
    has_hazard = any(hazard.code == Code.SAVED_STATE.id for hazard in report.hazards)
    return bool(report.optimizers or report.rng_layers) or has_hazard


def _saves_or_loads(source: Source, call: cst.Call) -> bool:
    name = inference.last_name(call.func)
    if name in ("save", "restore") and isinstance(call.func, cst.Attribute):
        return _is_checkpointer(source, call.func.value) or any(
            _is_orbax_call(source, argument.value) for argument in call.args
        )
    return any(
        path.startswith(module) and path.rpartition(".")[2] in names
        for path in source.paths(call.func)
        for module, names in _FUNCTIONS.items()
    )


def _is_orbax_call(source: Source, node: cst.CSTNode | None) -> bool:
    return isinstance(node, cst.Call) and any(
        path.startswith("orbax.") for path in source.paths(node.func)
    )


def _is_checkpointer(source: Source, node: cst.BaseExpression) -> bool:
    """Made by Orbax on the spot, or spelled as something in this file that is."""
    makers = [call for call in source.nodes(cst.Call) if _is_orbax_call(source, call)]
    for maker in makers:
        parent = source.parent(maker)
        entered = parent.asname if isinstance(parent, cst.WithItem) else None
        target = entered.name if entered else inference.assigned_target(source, maker)
        if maker is node or (target and inference.last_name(target) == inference.last_name(node)):
            return True
    return False
