"""Decide, across files, which audited optimizers must go on holding their models."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from compat._tools.api_names import GRAPH_FUNCTIONS, OPTIMIZER, Origin
from compat._tools.findings.report import Location, OptimizerRecord, Report
from compat._tools.migrate.evidence import place
from compat._tools.migrate.rewrite import Rewrite
from compat._tools.migrate.rules.old_optimizer import transformations, uses
from compat._tools.syntax import inference
from compat._tools.syntax.arguments import Arguments
from compat._tools.syntax.inference import is_target, last_name
from compat._tools.syntax.sites import SourceSite
from compat._tools.syntax.source import Source

_ANY_NAME = "*"
_KNOWN_PACKAGES = frozenset({"compat", "flax", "functools", "jax"})
_SAVING = frozenset({"flatten", "split", "state", "update"})


class OptimizerSurvey:
    """Give it each file with `add`, and then ask for `held`."""

    def __init__(self, report: Report) -> None:
        self._report = report
        files = (PurePosixPath(record.file) for record in report.optimizers)
        self.modules = {f.parent.name if f.stem == "__init__" else f.stem for f in files}
        """Those that make optimizers. A file that was not audited counts only if it imports one."""
        self._obstacles: dict[Location, str | None] = {}
        """For each constructor and use that was found: why it cannot change, or None if it can."""
        self._names: dict[Location, set[str | None]] = defaultdict(set)
        """What the source calls each optimizer."""
        self._renamings = uses.Renamings()
        self._suspects: list[tuple[str | None, str]] = []
        """Uses that the audit does not vouch for: the name of the object, and a description."""
        self._handed_over: list[tuple[str | None, str | None, str]] = []
        """Arguments of imported functions: the names of the object and the function, and where."""
        self._defined: set[str] = set()

    def add(self, path: str, rewrite: Rewrite) -> None:
        assert rewrite.evidence is not None
        if rewrite.evidence.file is None and not self._imports_audited_file(rewrite.source):
            return
        self._add_constructors(rewrite)
        self._add_uses(rewrite)
        self._renamings.add(rewrite.source)
        for name, node, what in _suspects(rewrite):
            line, _ = rewrite.source.name_position(node)
            self._suspects.append((name, f"{path}:{line} {what}"))
        source = rewrite.source
        self._defined |= inference.function_names(source)
        self._defined |= {cls.name for cls in source.unordered(ast.ClassDef)}
        for call in _imported_calls(source):
            where = f"{path}:{source.name_position(call.func).line}"
            self._handed_over += [
                (last_name(value), last_name(call.func), where)
                for value in Arguments.of(call).values
            ]

    def held(self, failed_files: set[str]) -> dict[Location, str]:
        """The optimizers that cannot become a `compat.Optimizer`, each with a reason."""
        records = self._report.optimizers
        held = {place(r): why for r in records if (why := next(self._reasons(r, failed_files), ""))}
        # Optimizers that reach the same update stand or fall together.
        served = defaultdict(list)
        for record in records:
            for use in record.uses:
                served[place(use)].append(record)
        pending = [record for record in records if place(record) in held]
        for record in pending:
            for use in record.uses:
                for other in served.pop(place(use), ()):
                    reason = f"{use.file}:{use.line} also serves one that holds its model"
                    held.setdefault(place(other), reason)
                    pending.append(other)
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
        names = self._renamings.aliases({*self._names[place(record)], _ANY_NAME})
        yield from (what for name, what in self._suspects if name in names)
        for name, function, where in self._handed_over:
            if name in names and function not in self._defined:
                yield f"{where} hands it to code that this run does not read"

    def _imports_audited_file(self, source: Source) -> bool:
        dotted = [alias.name for alias in source.unordered(ast.alias)]
        dotted += [statement.module or "" for statement in source.unordered(ast.ImportFrom)]
        return any(part in self.modules for name in dotted for part in name.split("."))

    def _add_constructors(self, rewrite: Rewrite) -> None:
        evidence = rewrite.evidence
        assert evidence is not None
        for site in filter(uses.is_plain_constructor, rewrite.all_sites):
            assert site.call is not None
            for record in evidence.optimizers.at(site.position):
                self._obstacles[place(record)] = _constructor_obstacle(rewrite, site)
                target = inference.assigned_target(rewrite.source, site.call)
                self._names[place(record)].add(last_name(target))

    def _add_uses(self, rewrite: Rewrite) -> None:
        evidence, source = rewrite.evidence, rewrite.source
        assert evidence is not None
        matches: Counter[Location] = Counter()
        for node, records in uses.audited_uses(rewrite).items():
            for record in records:
                self._names[place(record)].add(last_name(node.value))
            for location in set(map(place, evidence.optimizer_uses.at(source.name_position(node)))):
                matches[location] += 1
                is_ambiguous = matches[location] > 1
                obstacle = "has several uses" if is_ambiguous else _obstacle(rewrite, node)
                self._obstacles[location] = obstacle


def _constructor_obstacle(rewrite: Rewrite, site: SourceSite) -> str | None:
    if rewrite.is_ignored(site.node, site.call or site.node):
        return "is marked to ignore"
    is_blind = transformations.is_blind(rewrite.source, site)
    return None if is_blind else "has a transformation that may look at the parameters' tree"


def _obstacle(rewrite: Rewrite, use: ast.Attribute) -> str | None:
    source = rewrite.source
    if rewrite.is_ignored(use, inference.call_of(source, use) or use):
        return "is marked to ignore"
    if use.attr == "update" and not uses.plain_update_call(source, use):
        return "is not a plain update(grads)"
    if is_target(use):
        return "assigns its model"
    return None if uses.model_name(rewrite, use) else "has no name for its model"


def _imported_calls(source: Source) -> Iterator[ast.Call]:
    for call in source.nodes(ast.Call):
        packages = {path.partition(".")[0] for path in source.paths(call.func)}
        if source.imports(call.func) and packages - _KNOWN_PACKAGES:
            yield call


def _suspects(rewrite: Rewrite) -> Iterator[tuple[str | None, ast.expr, str]]:
    source, evidence = rewrite.source, rewrite.evidence
    assert evidence is not None
    audited = uses.audited_uses(rewrite)
    for use in uses.possible_old_uses(source):
        origin = inference.definition(source, use.value)
        is_declared = uses.is_declared_optimizer(source, use.value)
        if isinstance(origin, ast.Call) and is_declared:
            position = source.name_position(origin.func)
            if not evidence.optimizers.at(position):
                continue  # It belongs to an optimizer that was never made.
        if use not in audited:
            is_parameter = is_declared and isinstance(origin, ast.arg)
            name = _ANY_NAME if is_parameter else last_name(use.value)
            yield name, use, "may use it, but the audit did not see that"
    for node in source.attributes("tx"):
        if is_target(node):
            yield last_name(node.value), node, "replaces its transformation"
    seen = (use for record in evidence.report.optimizers for use in record.uses)
    models = {name.rpartition(".")[2] for use in seen for name in use.model_names}
    for site in rewrite.all_sites:
        if site.name in GRAPH_FUNCTIONS and (given := site.arguments.positional):
            name = last_name(given[0])
            yield name, site.node, "reaches the model through it"
            # As the code that saves a checkpoint, which a short run may not reach.
            is_unseen = site.name in _SAVING and not evidence.graph_calls(site)
            if is_unseen and name not in models:
                yield _ANY_NAME, site.node, "may take the state of something that holds it"
        elif (site.name, site.origin) == (OPTIMIZER, Origin.NNX) and not site.call:
            is_annotation = inference.is_annotation(source, site.node)
            if not is_annotation and not uses.subclass_at(source, site):
                yield _ANY_NAME, site.node, "refers to Flax's class"
