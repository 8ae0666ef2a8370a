"""Print a report for a person, or as GitHub annotations."""

import io
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from compat._tools.api_names import ALL_TRANSFORMS
from compat._tools.audit.reporting.upgrade_items import upgrade_items
from compat._tools.audit.static.locating import report_name
from compat._tools.findings.codes import Code
from compat._tools.findings.report import MODES, Finding, Location, Report, Site
from compat._tools.migrate.files.discovery import project_folders
from compat._tools.output import count, say

_SHOWN_PATHS = 4
_COLOURS = {"legacy": "red", "shared": "yellow", "tree": "green"}


class _Item(NamedTuple):
    location: Location
    title: str
    findings: list[Finding]


def summary(report: Report) -> str:
    ready = sum(site.needs == "tree" for site in report.sites)
    idle = len(_idle(report))
    total = len(report.sites) + idle
    text = f"{ready} of {count(total, 'site')} {'is' if total == 1 else 'are'} ready for tree mode"
    others = [
        f"{number} {'needs' if number == 1 else 'need'} {mode} mode"
        for mode in MODES[1:]
        if (number := sum(site.needs == mode for site in report.sites))
    ]
    others += [f"{idle} not exercised"] if idle else []
    return text + (f" ({', '.join(others)})." if others else ".")


def print_text(report: Report) -> None:
    # Rich only styles the text. On a closed pipe it would exit by itself, with status 1.
    is_terminal = Console().is_terminal
    console = Console(file=io.StringIO(), force_terminal=is_terminal, soft_wrap=True)

    def show(text: str, style: str = "") -> None:
        printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        with console.capture() as styled:
            console.print(Text(printable, style), end="")
        say(styled.get(), sys.stdout)

    explained: set[tuple[str, str, str]] = set()
    for heading, colour, items in _sections(report):
        show("")
        show(heading, f"bold {colour}")
        for location, title, findings in items:
            show(f"  {location.file}:{location.line}  {title}")
            for finding in findings:
                show(f"    {_describe(finding)}")
                # Each of these names its own class, and there may be many.
                message = "" if finding.code == Code.UNBUILT_CLASS.id else finding.message
                if (key := (finding.code, message, finding.fix)) not in explained:
                    show(f"      Fix: {finding.fix}", "dim")
                explained.add(key)
    show("")
    if not report.completed:
        show("The program failed, so this covers only the part that ran.", "bold red")
    show(summary(report), "bold")


def print_github(report: Report) -> None:
    def escape(text: str, special: str = "") -> str:
        return "".join(f"%{ord(c):02X}" if c in f"%\r\n{special}" else c for c in text)

    root = Path(report.root)
    # A checkout that was made without git has only the workspace.
    top = project_folders(root, Path(os.environ.get("GITHUB_WORKSPACE", root)))[-1]
    say("", sys.stdout)  # An annotation starts a line, and the program may have left one open.
    for heading, colour, items in _sections(report):
        level = "notice" if colour in ("green", "") else "warning"
        for location, title, findings in items:
            lines = [f"{_describe(finding)}. Fix: {finding.fix}" for finding in findings]
            if lines or colour != "green":
                file = report_name(str(root / location.file), top)
                where = f"file={escape(file, ':,')},line={location.line}"
                message = escape("\n".join([title, *lines]))
                say(f"::{level} {where},title={escape(heading, ':,')}::{message}", sys.stdout)
    say(summary(report), sys.stdout)


def _describe(finding: Finding) -> str:
    paths = finding.paths[:_SHOWN_PATHS]
    if rest := len(finding.paths) - len(paths):
        paths.append(f"and {rest} more")
    return f"{finding.code} {finding.message}" + (f": {', '.join(paths)}" if paths else "")


def _idle(report: Report) -> list[Location]:
    return [site for site in report.not_exercised if site.name in ALL_TRANSFORMS]


def _sections(report: Report) -> Iterator[tuple[str, str, list[_Item]]]:
    """What blocks most comes first."""
    by_mode: dict[str, list[_Item]] = defaultdict(list)
    for site in sorted(report.sites, key=lambda site: (-len(site.findings), -site.calls)):
        by_mode[site.needs].append(_Item(site, _title(site), site.findings))
    graph_calls = [
        _Item(call, call.name, [f for f in call.findings if f.code != Code.STATE_COPY.id])
        for call in report.graph_calls
        if call.needs_graph
    ]
    idle = [_Item(site, site.name, []) for site in report.not_exercised]
    sections = [
        ("Needs legacy mode", _COLOURS["legacy"], by_mode["legacy"]),
        ("Needs shared mode", _COLOURS["shared"], by_mode["shared"]),
        ("Graph functions and optimizers that need graph mode", _COLOURS["shared"], graph_calls),
        (f"Not exercised ({Code.NOT_EXERCISED.id})", "", idle),
        ("Changes after Flax 0.10", "yellow", list(_upgrade_items(report))),
        ("Ready for tree mode", _COLOURS["tree"], by_mode["tree"]),
    ]
    return (section for section in sections if section[2])


def _title(site: Site) -> str:
    function = f" of {site.function}" if site.function else ""
    return f"{site.transform}{function}, {count(site.calls, 'call')}"


def _upgrade_items(report: Report) -> Iterator[_Item]:
    distant = []
    for location, title, finding in upgrade_items(report):
        if report.files[location.file].loaded:
            yield _Item(location, title, [finding])
        else:
            distant.append(_Item(location, title, [finding]))
    if distant:  # A large project has many. The JSON and migrate name each.
        more = f", and {len(distant) - 1} more in such files" if distant[1:] else ""
        yield distant[0]._replace(title=f"unbuilt class in a file that was not loaded{more}")
