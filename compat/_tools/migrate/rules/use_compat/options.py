"""The arguments that mean one thing to Flax's function, and another to that of `compat`."""

import ast
from collections.abc import Callable
from typing import NamedTuple

from compat._tools.findings.codes import Code, Severity
from compat._tools.flax_options import ARGUMENT_NUMBERS, renumber
from compat._tools.migrate.editing.edits import Edit
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.syntax.positions import Span
from compat._tools.syntax.sites import Form, SourceSite
from compat._tools.syntax.source import root_name

_FIRST_FLAT_STATE = (0, 10, 4)


class Obstacle(NamedTuple):
    """Why the call stays Flax's. The class is about that call on the newest Flax."""

    reason: str
    fix: str = ""
    severity: Severity = Severity.ADVICE


def adapt(rewrite: Rewrite, site: SourceSite) -> Obstacle | None:
    """Edit the arguments of a call that is about to move, or edit nothing and say why not."""
    adapter = _ADAPTERS.get(site.name)
    return adapter(rewrite, site) if adapter else None


def _hides_options(site: SourceSite) -> bool:
    return site.form is Form.REFERENCE or site.arguments.hides_keywords


def _jit_partial(rewrite: Rewrite, site: SourceSite) -> Obstacle | None:
    obstacle = Obstacle(
        "compat.jit_partial numbers arguments differently, and the numbers are not plain here",
        "call compat.jit_partial, and count each bound argument in static_argnums and "
        "donate_argnums",
    )
    if site.form is not Form.CALL or _hides_options(site):
        return obstacle
    options = [found for name in ARGUMENT_NUMBERS if (found := site.keyword(name))]
    if options and site.arguments.has_star:
        return obstacle
    bound = len(site.arguments.positional[1:])
    texts = {}
    for option in options if bound != 1 else ():
        try:
            given = ast.literal_eval(option)
            old = () if given is None else (given,) if isinstance(given, int) else tuple(given)
            new = renumber(old, bound)
        except (ValueError, TypeError):
            return obstacle
        if new != old:
            texts[option] = str(new[0] if isinstance(given, int) and len(new) == 1 else new)
    rewrite.edits += [Edit(rewrite.source.outer_span(node), text) for node, text in texts.items()]
    return None


def _shard_map(rewrite: Rewrite, site: SourceSite) -> Obstacle | None:
    fix = "call compat.shard_map, and for auto= pass the mesh's other axes as axis_names="
    auto, mesh = site.keyword("auto"), site.keyword("mesh")
    if auto is None:
        may_have_auto = _hides_options(site) and not site.keyword("axis_names")
        return Obstacle("its options may hold auto=", fix) if may_have_auto else None
    if mesh is None or not isinstance(root_name(mesh), ast.Name):  # It will be read twice.
        reason = "auto= is gone from Flax 0.12.1, and the mesh has no name here"
        return Obstacle(reason, fix, Severity.WILL_FAIL)
    source = rewrite.source
    keyword = next(keyword for keyword in site.arguments.keywords if keyword.value is auto)
    start = source.span(keyword).start
    rewrite.edits.append(Edit(Span(start, start.moved(len("auto"))), "axis_names"))
    rewrite.enclose(auto, f"{{*{source.text(mesh)}.axis_names}}.difference")
    problem = "from Flax 0.12.1, shard_map has no option auto="
    rewrite.note(site.node, Code.CHANGED_API, problem, fix, is_mended=True)
    return None


def _flatten(rewrite: Rewrite, site: SourceSite) -> Obstacle | None:
    keywords = site.arguments.named.keys()
    if others := sorted(keywords - {"graph", "with_paths"}):
        return Obstacle(f"compat.flatten takes no {others[0]}=")
    if len(site.arguments.positional) > 1:
        reason = "flatten takes one positional argument from Flax 0.10.4"
        return Obstacle(reason, "pass ref_index= by keyword", Severity.WILL_FAIL)
    change = "flatten gives a State up to Flax 0.10.3, and (path, leaf) pairs later and in compat"
    fix = "call compat.split for a State"
    release = rewrite.written_for.release
    if release and release < _FIRST_FLAT_STATE:
        return Obstacle(change, fix, Severity.WILL_FAIL)
    if release is None and not keywords:  # Those keywords came later.
        fix = f"if the code is that old, {fix}"
        rewrite.note(site.node, Code.USE_COMPAT, change, fix)
    return None


def _update(rewrite: Rewrite, site: SourceSite) -> Obstacle | None:
    writes = rewrite.evidence.hazards(Code.CAPTURED_WRITE) if rewrite.evidence else []
    if any(site.span.start.line <= write.line <= site.span.end.line for write in writes):
        return Obstacle("compat.update refuses this write to a captured object on every Flax")
    return None


_ADAPTERS: dict[str, Callable[[Rewrite, SourceSite], Obstacle | None]] = {
    "flatten": _flatten,
    "jit_partial": _jit_partial,
    "shard_map": _shard_map,
    "update": _update,
}
