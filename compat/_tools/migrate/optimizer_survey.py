"""Decide, across files, which audited optimizers must stay as they are."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

import libcst as cst

from compat._tools.api_names import GRAPH_FUNCTIONS, OPTIMIZER, Origin
from compat._tools.migrate import inference, optimizer_uses
from compat._tools.migrate.evidence import place
from compat._tools.migrate.optimizer_uses import last_name
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.report import Location, OptimizerRecord, Report
from compat._tools.source import Source

_ANY_NAME = "*"


class OptimizerSurvey:
    """Give it each file with `add`, and then ask for `held`."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._obstacles: dict[Location, str | None] = {}
        """For each constructor and use that was found: why it cannot change, or None if it can."""
        self._names: dict[Location, set[str | None]] = defaultdict(set)
        """What the source calls each optimizer."""
        self._renamings: set[tuple[str | None, str | None]] = set()
        self._suspects: list[tuple[str | None, str]] = []
        """Uses that the audit does not vouch for: the name of the object, and a description."""

    def add(self, path: str, rewrite: Rewrite) -> None:
        assert rewrite.evidence is not None
        if rewrite.evidence.file is None and not self._imports_audited_file(rewrite.source):
            return
        self._add_constructors(rewrite)
        self._add_uses(rewrite)
        self._renamings.update(_renamings(rewrite.source))
        for name, node, what in _suspects(rewrite):
            line, _ = rewrite.source.name_position(node)
            self._suspects.append((name, f"{path}:{line} {what}"))

    def held(self, failed_files: set[str]) -> dict[Location, str]:
        """The optimizers that must stay, each with a reason."""
        records = self._report.optimizers
        held = {place(r): why for r in records if (why := next(self._reasons(r, failed_files), ""))}
        # Optimizers that reach the same update stand or fall together.
        for _ in records:
            stuck = {place(u): held[place(r)] for r in records if place(r) in held for u in r.uses}
            for record in records:
                for use in record.uses:
                    if place(use) in stuck:
                        reason = f"{use.file}:{use.line} also serves an optimizer that must stay"
                        held.setdefault(place(record), reason)
        return held

    def _reasons(self, record: OptimizerRecord, failed_files: set[str]) -> Iterator[str]:
        if record.subclass:
            yield f"it is of the subclass {record.subclass}"
        for part in (record, *record.uses):
            where = f"{part.file}:{part.line}"
            if getattr(part, "kind", None) == "carrier":
                yield f"{where} reaches the model through it"
            elif part.file in failed_files or place(part) not in self._obstacles:
                yield f"its use at {where} cannot be rewritten in this run"
            elif obstacle := self._obstacles[place(part)]:
                yield f"{where} {obstacle}"
        names = self._names[place(record)] - {None} | {_ANY_NAME}
        while more := {new for old, new in self._renamings if old in names} - names - {None}:
            names |= more
        yield from (what for name, what in self._suspects if name in names)

    def _imports_audited_file(self, source: Source) -> bool:
        files = (PurePosixPath(record.file) for record in self._report.optimizers)
        modules = {f.parent.name if f.stem == "__init__" else f.stem for f in files}
        return any(
            name.value in modules
            and (source.enclosing(name, cst.Import) or source.enclosing(name, cst.ImportFrom))
            for name in source.nodes(cst.Name)
        )

    def _add_constructors(self, rewrite: Rewrite) -> None:
        evidence = rewrite.evidence
        assert evidence is not None
        for site in filter(optimizer_uses.is_plain_constructor, rewrite.all_sites):
            assert site.call is not None
            for record in evidence.at(self._report.optimizers, site.line, site.column):
                is_ignored = site not in rewrite.sites
                self._obstacles[place(record)] = "is marked to ignore" if is_ignored else None
                target = inference.assigned_target(rewrite.source, site.call)
                self._names[place(record)].add(last_name(target))

    def _add_uses(self, rewrite: Rewrite) -> None:
        evidence, source = rewrite.evidence, rewrite.source
        assert evidence is not None
        matches: Counter[Location] = Counter()
        for node, records in optimizer_uses.audited_uses(rewrite).items():
            for record in records:
                self._names[place(record)].add(last_name(node.value))
            uses = (use for record in records for use in record.uses)
            for location in set(map(place, evidence.at(uses, *source.name_position(node)))):
                matches[location] += 1
                is_ambiguous = matches[location] > 1
                obstacle = "has several uses" if is_ambiguous else _obstacle(rewrite, node)
                self._obstacles[location] = obstacle


def _obstacle(rewrite: Rewrite, use: cst.Attribute) -> str | None:
    source = rewrite.source
    if rewrite.is_ignored(use, inference.call_of(source, use) or use):
        return "is marked to ignore"
    if use.attr.value == "update" and not optimizer_uses.old_update_call(source, use):
        return "is not a plain update(grads)"
    if getattr(source.parent(use), "target", None) is use:
        return "assigns its model"
    return None if optimizer_uses.model_name(rewrite, use) else "has no name for its model"


def _renamings(source: Source) -> Iterator[tuple[str | None, str | None]]:
    """The pairs of names for one object that `b = a` and `f(a)` make."""
    for assign in source.nodes(cst.Assign):
        yield from ((last_name(assign.value), last_name(t.target)) for t in assign.targets)
    for call in source.nodes(cst.Call):
        parameters = inference.parameters(inference.definition(source, call.func))
        for value, parameter in zip(inference.positional(call.args), parameters, strict=False):
            yield last_name(value), parameter.name.value
        yield from ((last_name(a.value), last_name(a.keyword)) for a in call.args if a.keyword)


def _suspects(rewrite: Rewrite) -> Iterator[tuple[str | None, cst.CSTNode, str]]:
    source, evidence = rewrite.source, rewrite.evidence
    assert evidence is not None
    audited = optimizer_uses.audited_uses(rewrite)
    for use in optimizer_uses.possible_old_uses(source):
        origin = inference.definition(source, use.value)
        is_declared = optimizer_uses.is_declared_optimizer(source, use.value)
        if isinstance(origin, cst.Call) and is_declared:
            position = source.name_position(origin.func)
            if not evidence.at(evidence.report.optimizers, *position):
                continue  # It belongs to an optimizer that was never made.
        if use not in audited:
            is_parameter = is_declared and isinstance(origin, cst.Param)
            name = _ANY_NAME if is_parameter else last_name(use.value)
            yield name, use, "may use it, but the audit did not see that"
    for site in rewrite.all_sites:
        given = inference.positional(site.arguments)
        if site.name in GRAPH_FUNCTIONS and given:
            yield last_name(given[0]), site.node, "reaches the model through it"
        elif (site.name, site.origin) == (OPTIMIZER, Origin.NNX) and not site.call:
            call = source.enclosing(site.node, cst.Call)
            if call and source.paths(call.func) == {"builtins.isinstance"}:
                yield _ANY_NAME, site.node, "tests for Flax's class"
