"""Turn the journal into a report."""

import dataclasses
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from compat import __version__
from compat._tools.api_names import ALL_TRANSFORMS, MODELESS_FUNCTIONS, OPTIMIZER
from compat._tools.audit.journal import Calls, Hazard, Journal, Observation
from compat._tools.audit.static.locating import File, report_name
from compat._tools.audit.static.unbuilt_classes import UnbuiltClasses
from compat._tools.findings import report
from compat._tools.findings.codes import Code
from compat._tools.findings.report import Finding, Location, ModeName
from compat._tools.running.frames import Spot
from compat._tools.syntax import inference
from compat._tools.syntax.sites import Form

LocationT = TypeVar("LocationT", bound=Location)


def _fields(location: Location) -> dict[str, Any]:
    return dataclasses.asdict(location)


def _in_order(records: Iterable[LocationT]) -> list[LocationT]:
    return sorted(records, key=lambda r: (r.file, r.line, r.column or 0, repr(r)))


class Assembly:
    def __init__(self, journal: Journal, root: Path, started: float) -> None:
        self._journal, self._root = journal, root
        spots = [
            *(spot for spot, _ in (*journal.calls, *journal.rng_layers, *journal.variable_uses)),
            *(container.spot for container in journal.containers),
            *(use.spot for optimizer in journal.optimizers.values() for use in optimizer.uses),
        ]
        recorded = {spot.path for spot in spots}
        lines = {h.path for h in journal.hazards} | {spot.path for spot in journal.stable_saves}
        paths = sorted(recorded | journal.files | lines)
        self.files = {path: File(path, root, started, path in recorded) for path in paths}

    def build(self, command: list[str], *, completed: bool) -> report.Report:
        ran = self._calls_by_site()
        records = [self._record(*key, calls) for key, calls in ran.items()]
        unbuilt = UnbuiltClasses(self._journal.module_classes, self.files, self._root)
        hazards = [*self._journal.hazards, *unbuilt.hazards()]
        files = {f.name: report.FileRecord(sha256=f.sha256) for f in self.files.values()}
        for path in sorted({hazard.path for hazard in hazards} - self.files.keys()):
            record = report.FileRecord(sha256=unbuilt.sha256(path), loaded=False)
            files[report_name(path, self._root)] = record
        return report.Report(
            sites=_in_order(r for r in records if isinstance(r, report.Site)),
            graph_calls=_in_order(r for r in records if isinstance(r, report.GraphCall)),
            not_exercised=[site for site in self._all_sites() if _key(site) not in ran],
            optimizers=_in_order(self._optimizers()),
            containers=_in_order(self._containers()),
            rng_layers=_in_order(
                report.LayerRecord(**_fields(location), class_name=name)
                for spot, name in self._journal.rng_layers
                for location in self.files[spot.path].attributes_at(spot, name, called=True)
            ),
            variable_uses=_in_order(
                {
                    report.VariableUse(**_fields(self.files[spot.path].line(spot)), metadata=name)
                    for spot, name in self._journal.variable_uses
                }
            ),
            hazards=_in_order(map(self._hazard, hazards)),
            stable_saves=_in_order(
                {
                    Location(file=report_name(spot.path, self._root), line=spot.line)
                    for spot in self._journal.stable_saves
                }
            ),
            files=files,
            root=str(self._root),
            environment=report.Environment(
                python=platform.python_version(),
                flax=metadata.version("flax"),
                jax=metadata.version("jax"),
                compat=__version__,
                flax_copies_state=self._journal.flax_copies_state,
            ),
            command=command,
            completed=completed,
        )

    def _hazard(self, seen: Hazard) -> report.Hazard:
        return report.Hazard(
            file=report_name(seen.path, self._root),
            line=seen.line,
            code=seen.code.id,
            message=seen.message or seen.code.meaning,
            paths=list(seen.paths),
            fix=seen.fix or seen.code.fix,
        )

    def _all_sites(self) -> Iterator[report.IdleSite]:
        for file in self.files.values():
            for site in file.sites:
                is_type = site.name == OPTIMIZER and site.form is Form.REFERENCE
                is_annotation = file.source and inference.is_annotation(file.source, site.node)
                if not (is_type or is_annotation or site.name in MODELESS_FUNCTIONS):
                    yield report.IdleSite(**_fields(file.location(site)), name=site.name)

    def _named_at(self, spot: Spot, name: str) -> list[Location]:
        """The sites that a call came from: on its line, or else under a name that it uses."""
        file = self.files[spot.path]
        if sites := file.sites_at(spot, name):
            return list(map(file.location, sites))
        words = file.words(spot)
        for candidates in ([file], self.files.values()):
            found = [
                other.location(site)
                for other in candidates
                for alias, site in other.aliases(name)
                if alias in words
            ]
            if found:
                return found
        return []

    def _calls_by_site(self) -> dict[tuple[Location, str], list[Calls]]:
        ran: dict[tuple[Location, str], list[Calls]] = defaultdict(list)
        untraced = []
        for (spot, name), calls in list(self._journal.calls.items()):
            if calls.count:
                locations = self._named_at(spot, name)
                untraced += [] if locations else [(name, calls)]
                for location in locations or [self.files[spot.path].line(spot)]:
                    ran[location, name].append(calls)
        for name, calls in untraced:  # It may have come through any alias, so each answers for it.
            for file in self.files.values():
                for _, site in file.aliases(name):
                    ran.get((file.location(site), name), []).append(calls)
        return dict(ran)

    def _constructor(self, spot: Spot) -> Location:
        file = self.files[spot.path]
        sites = file.sites_at(spot, OPTIMIZER)
        return file.location(sites[0]) if len(sites) == 1 else file.line(spot)

    def _record(
        self, location: Location, name: str, runs: list[Calls]
    ) -> report.Site | report.GraphCall:
        observations = list({seen: None for calls in runs for seen in calls.observations})
        if {calls.has_returned for calls in runs} - {None} == {False}:
            message = "every call raised, so what the function changes is not known"
            observations.append(Observation(Code.NOT_EXERCISED, "legacy", message=message))
        needs = report.widest(seen.needs for seen in observations)
        common: dict[str, Any] = _fields(location) | {
            "findings": _findings(observations),
            "calls": sum(calls.count for calls in runs),
            "optimizers": _in_order({self._constructor(s) for c in runs for s in c.optimizers}),
        }
        if name not in ALL_TRANSFORMS:
            return report.GraphCall(**common, name=name, needs_graph=needs != "tree")
        grad = None
        if facts := [fact for calls in runs for fact in calls.gradients]:
            grad = report.GradFacts(
                modules=any(fact.modules for fact in facts),
                diff_state=any(fact.diff_state for fact in facts),
                wrt_is_equivalent=all(fact.wrt_is_equivalent for fact in facts),
            )
        function = ", ".join(dict.fromkeys(calls.function for calls in runs if calls.function))
        return report.Site(**common, transform=name, needs=needs, function=function, grad=grad)

    def _optimizers(self) -> Iterator[report.OptimizerRecord]:
        for spot, optimizer in self._journal.optimizers.items():
            uses = []
            for (at, kind), names in optimizer.uses.items():
                file = self.files[at.path]
                locations = [file.line(at)]
                if kind != "carrier":
                    locations = file.attributes_at(at, kind, called=kind == "update")
                uses += [
                    report.OptimizerUse(**_fields(location), kind=kind, model_names=names)
                    for location in locations
                ]
            where = _fields(self._constructor(spot))
            yield report.OptimizerRecord(**where, subclass=optimizer.subclass, uses=_in_order(uses))

    def _containers(self) -> Iterator[report.ContainerRecord]:
        for spot, class_name, attribute, kind in self._journal.containers:
            for location in self.files[spot.path].attributes_at(spot, attribute):
                yield report.ContainerRecord(
                    **_fields(location), class_name=class_name, attribute=attribute, kind=kind
                )


def _key(site: report.IdleSite) -> tuple[Location, str]:
    return Location(file=site.file, line=site.line, column=site.column), site.name


def _findings(observations: list[Observation]) -> list[Finding]:
    """One for each cause, the most blocking first."""
    groups: dict[tuple[ModeName, str, str], list[Observation]] = defaultdict(list)
    for seen in observations:
        groups[seen.needs, seen.code.id, seen.message or seen.code.meaning].append(seen)
    return [
        Finding(
            code=code,
            message=message,
            paths=list(dict.fromkeys(path for seen in group for path in seen.paths)),
            fix=group[0].fix or group[0].code.fix,
        )
        for (_, code, message), group in sorted(
            groups.items(), key=lambda item: (-report.MODES.index(item[0][0]), item[0][1])
        )
    ]
