"""`nnx.jit` becomes `compat.jit`, and so for every transform and graph function."""

import libcst as cst

from compat._tools.api_names import FUNCTIONS, MODELESS_FUNCTIONS, Origin, split_path
from compat._tools.codes import Code
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.pin_mode import pin
from compat._tools.sites import references


def apply(rewrite: Rewrite) -> None:
    for site in rewrite.sites:
        if site.name not in FUNCTIONS or site.origin is Origin.COMPAT:
            continue
        if site.origin is Origin.NNX_LEGACY and site.name not in MODELESS_FUNCTIONS:
            if obstacle := rewrite.keyword_obstacle(site):
                problem = f"nnx.compat.{site.name} must stay in legacy mode, but {obstacle}"
                fix = f"call compat.{site.name} and {Code.PIN_MODE.fix}"
                rewrite.note(site.node, Code.USE_COMPAT, problem, fix)
                continue
            pin(rewrite, site, "legacy")
        rewrite.move_to_compat(site)
    _note_unresolved(rewrite)


def _note_unresolved(rewrite: Rewrite) -> None:
    source = rewrite.source
    for node in references(source):
        names = filter(None, map(split_path, source.paths(node)))
        may_be_flax = any(o is not Origin.COMPAT and name in FUNCTIONS for o, name in names)
        if may_be_flax and source.api_name(node) is None:
            problem = f"{source.text(node)} is Flax's under only some of its bindings"
            rewrite.note(node, Code.USE_COMPAT, problem)
    for statement in source.nodes(cst.ImportFrom):
        if statement.module and isinstance(statement.names, cst.ImportStar):
            origin, _ = split_path(f"{source.text(statement.module)}.x") or (Origin.COMPAT, "")
            if origin is not Origin.COMPAT and not statement.relative:
                problem = "a star import hides which names are Flax's"
                fix = "import the names one by one, and migrate again"
                rewrite.note(statement, Code.USE_COMPAT, problem, fix)
