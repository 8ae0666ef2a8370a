"""What an audit says about one file."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from compat._tools.findings.codes import Code
from compat._tools.findings.report import (
    FileRecord,
    GraphCall,
    Hazard,
    Location,
    OptimizerRecord,
    OptimizerUse,
    Report,
    Site,
    content_hash,
)
from compat._tools.syntax.positions import Position
from compat._tools.syntax.sites import SourceSite

LocationT = TypeVar("LocationT", bound=Location)


def place(record: Location) -> Location:
    """Just the location of a record, as a key."""
    return Location(file=record.file, line=record.line, column=record.column)


def audited_names(report: Report) -> dict[Path, str]:
    """Each audited file's name in the report, by its path.

    The working directory serves as a second root, for an audit that was copied out of its
    project. The hashes guard against a wrong match.
    """
    roots = (Path.cwd(), Path(report.root))
    return {
        (root / name).resolve(): name
        for root in roots
        for name, record in report.files.items()
        if record.loaded or _is_unchanged(root / name, record)
    }


def _is_unchanged(path: Path, record: FileRecord) -> bool:
    """A file that never ran may change without calling for a new audit."""
    try:
        return path.is_file() and content_hash(path.read_bytes()) == record.sha256
    except OSError:
        return False


class Records(Generic[LocationT]):
    """Those of one kind that are about one file."""

    def __init__(self, records: Iterable[LocationT], file: str | None) -> None:
        self._all = [record for record in records if record.file == file]
        self._by_place: dict[tuple[int, int | None], list[LocationT]] = defaultdict(list)
        for record in self._all:
            self._by_place[record.line, record.column].append(record)

    def __iter__(self) -> Iterator[LocationT]:
        return iter(self._all)

    def at(self, position: Position) -> list[LocationT]:
        """A record without a column is about its whole line."""
        places = (position.line, position.offset + 1), (position.line, None)
        return [record for key in places for record in self._by_place.get(key, ())]

    def apart_from(self, sites: Iterable[SourceSite]) -> list[LocationT]:
        matched = {id(record) for site in sites for record in self.at(site.position)}
        return [record for record in self._all if id(record) not in matched]


class Evidence:
    """`listed_as` is the file's key in `Report.files`, if it has one."""

    def __init__(self, report: Report, listed_as: str | None) -> None:
        self.report, self._listed_as = report, listed_as
        self.file = listed_as if listed_as is not None and report.files[listed_as].loaded else None
        """The file's name in the report, or None if the audited run never loaded it."""
        self.sites = self.own(report.sites)
        self.calls = self.own(report.graph_calls)
        self.containers = self.own(report.containers)
        self.optimizers = self.own(report.optimizers)
        self.optimizer_uses = self.own(use for record in report.optimizers for use in record.uses)

    def own(self, records: Iterable[LocationT]) -> Records[LocationT]:
        return Records(records, self.file)

    def transform_runs(self, site: SourceSite) -> list[Site]:
        return [record for record in self.sites.at(site.position) if record.transform == site.name]

    def graph_calls(self, site: SourceSite) -> list[GraphCall]:
        return [record for record in self.calls.at(site.position) if record.name == site.name]

    def optimizer_of(self, use: OptimizerUse) -> OptimizerRecord:
        return self._optimizers_by_use[id(use)]

    @functools.cached_property
    def _optimizers_by_use(self) -> dict[int, OptimizerRecord]:
        return {id(use): record for record in self.report.optimizers for use in record.uses}

    def hazards(self, code: Code) -> list[Hazard]:
        return self._hazards.get(code.id, [])

    @functools.cached_property
    def _hazards(self) -> dict[str, list[Hazard]]:
        found = defaultdict(list)
        for hazard in Records(self.report.hazards, self._listed_as):
            found[hazard.code].append(hazard)
        return found

    def ready_calls(self) -> Counter[str]:
        """For each function, the number of its sites in the file that can run in tree mode."""
        transforms = Counter(site.transform for site in self.sites if site.needs == "tree")
        return transforms + Counter(call.name for call in self.calls if not call.needs_graph)
