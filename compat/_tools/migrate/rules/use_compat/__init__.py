"""`nnx.jit` becomes `compat.jit`, and so for every transform and graph function."""

import ast

from compat._tools.api_names import FUNCTIONS, MODELESS_FUNCTIONS, Origin, split_path
from compat._tools.findings.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.pin_mode import pin
from compat._tools.migrate.rules.use_compat.options import Obstacle, adapt
from compat._tools.syntax.inference import is_target
from compat._tools.syntax.positions import Position
from compat._tools.syntax.sites import Form


def apply(rewrite: Rewrite) -> None:
    source = rewrite.source
    patched = {source.nnx_name(a) for a in source.attributes(*FUNCTIONS) if is_target(a)}
    for site in rewrite.sites:
        if site.name not in FUNCTIONS or site.origin is Origin.COMPAT:
            continue
        is_legacy = site.origin is Origin.NNX_LEGACY and site.name not in MODELESS_FUNCTIONS
        if is_legacy and (cause := rewrite.keyword_obstacle(site)):
            problem = f"nnx.compat.{site.name} must stay in legacy mode, but {cause}"
            fix = f"call compat.{site.name} and {Code.PIN_MODE.fix}"
            rewrite.note(site.node, Code.USE_COMPAT, problem, fix)
            continue
        replaced = Obstacle(f"this file replaces nnx.{site.name}")
        if obstacle := replaced if site.name in patched else adapt(rewrite, site):
            reason, fix, severity = obstacle
            problem = f"left as it is, because {reason}"
            rewrite.note(site.node, Code.USE_COMPAT, problem, fix, severity=severity)
            continue
        if is_legacy:
            pin(rewrite, site, "legacy")
        rewrite.move_to_compat(site)
    _note_unresolved(rewrite)
    _note_indirect_calls(rewrite)


def _note_indirect_calls(rewrite: Rewrite) -> None:
    """The audit sees through names that come from another file, or from `getattr`."""
    evidence, sites = rewrite.evidence, rewrite.all_sites
    if evidence is None:
        return
    calls = [(r.line, r.transform) for r in evidence.sites.apart_from(sites)]
    calls += [(r.line, r.name) for r in evidence.calls.apart_from(sites)]
    handed_on = {s.name for s in sites if s.form is not Form.CALL and not s.decorated}
    noted = {note.position.line for note in rewrite.notes}
    for line, name in calls:
        if name in FUNCTIONS - handed_on and line not in noted:
            problem = f"{name} ran here, under a name that this file does not import from Flax"
            fix = "import it from Flax or compat in this file, then audit and migrate again"
            rewrite.note(Position(line, 0), Code.USE_COMPAT, problem, fix)


def _note_unresolved(rewrite: Rewrite) -> None:
    source = rewrite.source
    for node in source.api_references:
        names = filter(None, map(split_path, source.paths(node)))
        if source.api_name(node) is None and any(
            origin is not Origin.COMPAT and name in FUNCTIONS for origin, name in names
        ):
            problem = f"{source.text(node)} is Flax's under only some of its bindings"
            rewrite.note(node, Code.USE_COMPAT, problem)
    for statement in source.nodes(ast.ImportFrom):
        if statement.names[0].name == "*" and not statement.level:
            origin, _ = split_path(f"{statement.module}.x") or (Origin.COMPAT, "")
            if origin is not Origin.COMPAT:
                problem = "a star import hides which names are Flax's"
                fix = "import the names one by one, and migrate again"
                rewrite.note(statement, Code.USE_COMPAT, problem, fix)
