"""Whether the program itself would fail to load its old checkpoints, if state paths changed."""

import ast

from compat._tools.findings.codes import Code
from compat._tools.migrate.rules.saved_state import saves_or_loads
from compat._tools.syntax import inference
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.code.statements import calls_in

_LOADS = ("restore", "restore_checkpoint", "load_pytree", "from_bytes", "msgpack_restore")


def _fixed_loader(project: Project, moves_streams: bool) -> str | None:
    """What loads state other than through `compat.restore`, which follows a change of paths.

    A load is harmless if the audit saw state saved or loaded, and none whose paths could change.
    """
    report = project.audited.report
    codes = {hazard.code: hazard for hazard in report.hazards}
    if pickle := codes.get(Code.PICKLED_STATE.id):
        return f"a pickle in {pickle.file}"
    # The audit of migrated code does not know the layers that keep an `Rngs`.
    trusts_saves = not moves_streams or report.rng_layers
    if trusts_saves and report.stable_saves and Code.SAVED_STATE.id not in codes:
        return None
    for source in dict.fromkeys(it for word in _LOADS for it in project.sources(word)):
        for call in inference.calls_named(source, *_LOADS):
            is_imported = isinstance(call.func, ast.Attribute) and source.imports(call.func)
            # A manager may be handed in from anywhere, so any object's `restore` counts.
            is_method = inference.last_name(call.func) == "restore" and not is_imported
            if source.is_surely(call.func, "compat.restore"):
                if not (moves_streams and _fills_a_state(source, call)):
                    continue
                return f"the `State` of {project.quote(call.func)}"
            if saves_or_loads(source, call) or (is_method and _uses_orbax(project)):
                return project.quote(call.func)
    return None


def require_loadable(project: Project, what: str, *, moves_streams: bool = False) -> None:
    if loader := _fixed_loader(project, moves_streams):
        raise Declined(
            f"{what} would change, and {loader} could not load old checkpoints. "
            "Load them into the modules with compat.restore, and upgrade again"
        )


def _fills_a_state(source: Source, call: ast.Call) -> bool:
    """That has no modules by which a stream could be followed."""
    parts = [part for target in call.args[1:2] for part in ast.walk(target)]
    symbols = filter(None, map(source.symbol, parts))
    parts += (source.statement(it.node) for symbol in symbols for it in symbol.bindings)
    made = (
        call for part in parts if not isinstance(part, ast.FunctionDef) for call in calls_in(part)
    )
    return any((source.api_name(it.func) or (None, ""))[1] in ("split", "state") for it in made)


def _uses_orbax(project: Project) -> bool:
    return any(project.sources("orbax"))
