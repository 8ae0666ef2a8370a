"""The Flax that the code was written for, as far as an audit or `--from-flax` says."""

from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from compat._tools.errors import ToolError
from compat._tools.findings.report import Report


class WrittenFor(NamedTuple):
    """None is unknown."""

    release: tuple[int, ...] | None = None
    copies_state: bool | None = None
    """Its `state`, `split` and `merge` copy Variables."""


def find_written_for(option: str | None, report: Report | None) -> WrittenFor:
    audited = WrittenFor()
    if report:
        audited = WrittenFor(
            _release(report.environment.flax), report.environment.flax_copies_state
        )
    if option is None:
        return audited
    release = _release(option)
    if release is None:
        raise ToolError(f"--from-flax takes a version such as 0.10.7, not {option!r}")
    given = WrittenFor(release, release < (0, 11))
    if report and given.copies_state != audited.copies_state:
        raise ToolError(
            f"--from-flax {option} and the audit's Flax are on different sides of 0.11; "
            "leave the option out, or audit on that Flax"
        )
    return given


def _release(version: str) -> tuple[int, ...] | None:
    try:
        return Version(version).release
    except InvalidVersion:
        return None
