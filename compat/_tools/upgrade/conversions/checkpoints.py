"""Whether the program itself would fail to load its old checkpoints, if state paths changed."""

import ast

from compat._tools.findings.codes import Code
from compat._tools.migrate.rules.saved_state import saves_or_loads
from compat._tools.syntax import inference
from compat._tools.syntax.source import Source
from compat._tools.upgrade.code.project import Declined, Project
from compat._tools.upgrade.code.statements import calls_in

_LOADS = ("restore", "restore_checkpoint", "load_pytree", "from_bytes", "msgpack_restore")
_FILLS = ("from_state_dict", "replace_by_pure_dict")
"""These go by path, wherever their source is from."""
_PICKLERS = ("cloudpickle.", "dill.", "joblib.", "pickle.")


def _fixed_loader(project: Project, moves_streams: bool) -> str | None:
    """What loads state other than through `compat.restore`, which follows a change of paths."""
    report = project.audited.report
    codes = {hazard.code: hazard for hazard in report.hazards}
    if pickle := codes.get(Code.PICKLED_STATE.id):
        return f"a pickle in {pickle.file}"
    # The audit of migrated code does not know the layers that keep an `Rngs`.
    is_known = not moves_streams or report.rng_layers
    saves_no_such_path = is_known and report.stable_saves and Code.SAVED_STATE.id not in codes
    for name in () if saves_no_such_path else (*_LOADS, *_FILLS, "load", "loads"):
        for source in project.sources(name):
            for call in inference.calls_named(source, name):
                if _is_fixed(project, call, moves_streams):
                    return project.quote(call.func)
    return None


def _is_fixed(project: Project, call: ast.Call, moves_streams: bool) -> bool:
    source, name = project.source_of(call), inference.last_name(call.func)
    if source.is_surely(call.func, "compat.restore"):
        # A `State` has no modules by which a stream could be followed.
        return moves_streams and any(is_state(source, target) for target in call.args[1:2])
    if name not in _LOADS:
        is_pickle = any(path.startswith(_PICKLERS) for path in source.paths(call.func))
        return name in _FILLS or (is_pickle and not project.has_run(call))
    # A manager may be handed in from anywhere, so any object's `restore` counts.
    is_method = name == "restore" and not source.imports(call.func)
    return saves_or_loads(source, call) or (is_method and any(project.sources("orbax")))


def require_loadable(project: Project, what: str, *, moves_streams: bool = False) -> None:
    if loader := _fixed_loader(project, moves_streams):
        raise Declined(
            f"{what} would change, and {loader} could not load old checkpoints. "
            "Load them into the modules with compat.restore, and upgrade again"
        )


def is_state(source: Source, node: ast.expr) -> bool:
    """Or holds one."""
    parts = list(ast.walk(node))
    symbols = filter(None, map(source.symbol, parts))
    parts += (source.statement(it.node) for symbol in symbols for it in symbol.bindings)
    made = (
        call for part in parts if not isinstance(part, ast.FunctionDef) for call in calls_in(part)
    )
    return any(source.api_member(it.func) in ("split", "state") for it in made)
