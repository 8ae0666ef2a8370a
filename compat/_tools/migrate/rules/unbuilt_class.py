"""A module class that the audited run never built. Runs after the rule for plain containers."""

import ast
import dataclasses
from collections import defaultdict

from compat._tools.findings.codes import Code, Severity
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules._audited import hazards, note_hazard
from compat._tools.migrate.rules.plain_container import dataclass_fields
from compat._tools.migrate.rules.plain_container.contents import shows_state
from compat._tools.syntax import inference
from compat._tools.syntax.inference import last_name


def apply(rewrite: Rewrite) -> None:
    source, found = rewrite.source, hazards(rewrite, Code.UNBUILT_CLASS)
    if not found:
        return
    mended = {note.position for note in rewrite.mended if note.code == Code.PLAIN_CONTAINER.id}
    uses: dict[tuple[int, str], list[ast.Attribute]] = defaultdict(list)
    for node in source.nodes(ast.Attribute):
        if isinstance(node.value, ast.Name) and (owner := source.enclosing(node, ast.ClassDef)):
            uses[owner.lineno, f"{node.value.id}.{node.attr}"].append(node)
    declared = {
        (owner.lineno, f"self.{last_name(field.target)}")
        for owner, field in dataclass_fields.declarations(source)
        if source.name_position(field.target) in mended
    }

    def is_wrapped(own: list[ast.Attribute]) -> bool:
        targets = {
            source.name_position(use) for use in own if inference.assigned_value(source, use)
        }
        return bool(targets) and targets <= mended

    for hazard in found:
        own = {p: uses[hazard.line, p] for p in hazard.paths if (hazard.line, p) not in declared}
        left = [path for path in own if not is_wrapped(own[path])]
        likely = [path for path in left if any(shows_state(source, use) for use in own[path])]
        if left:
            severity = Severity.WILL_FAIL if likely else Severity.ADVICE
            narrowed = dataclasses.replace(hazard, paths=likely or left)
            note_hazard(rewrite, narrowed, Code.UNBUILT_CLASS, severity)
