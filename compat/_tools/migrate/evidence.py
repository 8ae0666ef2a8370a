"""What an audit says about one file."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from compat._tools.findings.codes import Code
from compat._tools.findings.report import (
    FileRecord,
    GraphCall,
    Hazard,
    Location,
    Report,
    Site,
    content_hash,
)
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


@dataclass(frozen=True)
class Evidence:
    report: Report
    listed_as: str | None
    """The file's key in `Report.files`, if it has one."""

    @property
    def file(self) -> str | None:
        """The file's name in the report, or None if the audited run never loaded it."""
        name = self.listed_as
        return name if name is not None and self.report.files[name].loaded else None

    def at(self, records: Iterable[LocationT], line: int, column: int) -> list[LocationT]:
        return [record for record in records if record.covers(self.file, line, column)]

    def elsewhere(self, records: Iterable[LocationT], sites: list[SourceSite]) -> list[LocationT]:
        """The records in this file that are about none of `sites`."""
        return [
            record
            for record in records
            if record.file == self.file
            and not any(record.covers(self.file, site.line, site.column) for site in sites)
        ]

    def transform_runs(self, site: SourceSite) -> list[Site]:
        records = self.at(self.report.sites, site.line, site.column)
        return [record for record in records if record.transform == site.name]

    def graph_calls(self, site: SourceSite) -> list[GraphCall]:
        records = self.at(self.report.graph_calls, site.line, site.column)
        return [record for record in records if record.name == site.name]

    def hazards(self, code: Code) -> list[Hazard]:
        return [h for h in self.report.hazards if (h.file, h.code) == (self.listed_as, code.id)]

    def ready_calls(self) -> Counter[str]:
        """For each function, the number of its sites in the file that can run in tree mode."""
        sites = (s for s in self.report.sites if s.file == self.file and s.needs == "tree")
        calls = (c for c in self.report.graph_calls if c.file == self.file and not c.needs_graph)
        return Counter(s.transform for s in sites) + Counter(call.name for call in calls)
