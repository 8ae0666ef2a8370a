"""A module class that the audited run never built. Runs after the rule for plain containers."""

import dataclasses
from collections import defaultdict

import libcst as cst

from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules import _audited
from compat._tools.migrate.rules.plain_container import dataclass_fields
from compat._tools.migrate.rules.plain_container.contents import shows_state
from compat._tools.syntax import inference


def apply(rewrite: Rewrite) -> None:
    source, found = rewrite.source, _audited.audited(rewrite, Code.UNBUILT_CLASS)
    uses: dict[tuple[int, str], list[cst.Attribute]] = defaultdict(list)
    for node in source.nodes(cst.Attribute) if found else ():
        owner = source.enclosing(node, cst.ClassDef)
        if owner and isinstance(node.value, cst.Name):
            uses[source.name_position(owner.name)[0], source.text(node)].append(node)
    declared = (
        {
            (source.name_position(owner.name)[0], f"self.{source.text(field.target)}")
            for owner, field in dataclass_fields.declarations(source)
            if any(
                source.span(field).start < e.span.start <= source.span(field).end
                for e in rewrite.edits
            )
        }
        if found
        else set()
    )
    for hazard in found:
        own = {
            path: uses[hazard.line, path]
            for path in hazard.paths
            if (hazard.line, path) not in declared
        }
        left = [path for path in own if not _is_wrapped(rewrite, own[path])]
        likely = [path for path in left if any(shows_state(source, use) for use in own[path])]
        if left:
            severity = Severity.WILL_FAIL if likely else Severity.ADVICE
            narrowed = dataclasses.replace(hazard, paths=likely or left)
            _audited.note(rewrite, narrowed, Code.UNBUILT_CLASS, severity)


def _is_wrapped(rewrite: Rewrite, uses: list[cst.Attribute]) -> bool:
    """Whether NC202 rewrites each of the attribute's assignments."""
    source = rewrite.source
    values = filter(None, (inference.assigned_value(source, use) for use in uses))
    starts = {source.outer_span(value).start for value in values}
    return bool(starts) and starts <= {e.span.start for e in rewrite.edits if e.text.endswith("(")}
