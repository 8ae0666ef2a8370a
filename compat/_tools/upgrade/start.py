"""Record and audit the program as it is, and migrate its files in memory."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from compat._tools.errors import ToolError
from compat._tools.findings.report import Report, content_hash, read_report
from compat._tools.migrate.files.discovery import find_files, project_folders
from compat._tools.migrate.migrator import open_document
from compat._tools.migrate.rewrite import Note
from compat._tools.migrate.runner import work_out
from compat._tools.running.program import UserProgram
from compat._tools.syntax.positions import Position
from compat._tools.syntax.tree import SourceError, decode, parse
from compat._tools.upgrade.code.names import module_name
from compat._tools.upgrade.code.project import Audited, Mark, Project
from compat._tools.upgrade.runs.job import Spot
from compat._tools.upgrade.runs.launching import Ran, Runs


class Start(NamedTuple):
    recorded: Ran
    audited: Ran
    original: Project
    migrated: Project
    notes: list[tuple[Mark, Note]]
    """Migrate's."""
    unmigrated: list[str]
    """The outsiders that migrate would change."""

    def changed(self, project: Project) -> dict[str, bytes]:
        old = self.original.contents
        return {name: new for name, new in project.contents.items() if new != old[name]}


def start(program: UserProgram, runs: Runs) -> Start:
    recorded = _required(runs.run("recording the program as it is", "record", {}), "recorded")
    audited = _required(runs.run("auditing it", "audit", {}), "audited")
    report = read_report(audited.result)
    folders = [Path()] if program.is_module else [Path(), Path(program.target).resolve().parent]
    roots = list(dict.fromkeys(project_folders(folder, folder)[-1] for folder in folders))
    contents = _loaded(report, roots)
    outsiders = _outsiders(report, roots, contents)
    migrations, failures = work_out([*map(Path, contents), *map(Path, outsiders)], audited.result)
    for path, cause in failures.items():
        if path.as_posix() in contents:
            raise ToolError(f"{path}: {cause}")
    own = {it.path.as_posix(): it for it in migrations if it.path.as_posix() in contents}
    probed = recorded.probed
    spots = probed.unreached, probed.repeated, probed.variable_shardings
    original = Project(
        contents, outsiders, Audited(report, *(_marks(it, contents) for it in spots))
    )
    return Start(
        recorded,
        audited,
        original,
        original.edited({name: it.edits for name, it in own.items()}),
        [(Mark(name, note.position), note) for name, it in own.items() for note in it.notes],
        [it.path.as_posix() for it in migrations if it.edits and it.path.as_posix() not in own],
    )


def _required(ran: Ran, what: str) -> Ran:
    if ran.status:
        raise ToolError(
            f"the program could not be {what}, and nothing was changed:\n{ran.last_lines}"
        )
    return ran


def _loaded(report: Report, roots: list[Path]) -> dict[str, bytes]:
    """A package that is installed from some other folder is not this program's to change."""
    contents = {}
    for name, record in report.files.items():
        path = Path(name).resolve()
        if record.loaded and path.is_file() and any(map(path.is_relative_to, roots)):
            contents[name] = path.read_bytes()
            if content_hash(contents[name]) != record.sha256:
                raise ToolError(f"{name} changed while the program ran")
    return contents


def _outsiders(report: Report, roots: list[Path], contents: dict[str, bytes]) -> dict[str, str]:
    """The other files that were loaded, and those that import any of the program's."""
    texts = {}
    for path in find_files([*roots, *map(Path, report.files)], lambda path, cause: None):
        if (name := Path(os.path.relpath(path.resolve())).as_posix()) not in contents:
            with contextlib.suppress(OSError, SourceError):
                texts[name] = open_document(path, path.read_bytes()).code
    found = {
        name: texts.pop(name)
        for name in list(texts)
        if getattr(report.files.get(name), "loaded", False)
    }
    wanted = list(contents)
    while wanted:
        modules = "|".join(re.escape(module_name(name)) for name in wanted)
        pattern = re.compile(rf"\b(from\s+[\w.]*|import\s+(\([^)]*|.*))\b({modules})\b")
        wanted = [name for name, text in texts.items() if pattern.search(text)]
        found |= {name: texts.pop(name) for name in wanted}
    return {name: code for name, code in found.items() if _parses(code)}


def _parses(code: str) -> bool:
    with contextlib.suppress(SourceError):
        return bool(parse(code).body)
    return False


def _marks(spots: list[Spot], contents: dict[str, bytes]) -> list[Mark]:
    files = {}
    for name, content in contents.items():
        with contextlib.suppress(SourceError):
            files[os.path.realpath(name)] = name, re.split(r"\r\n?|\n", decode(content)[0])
    return [
        Mark(name, Position(line, len(lines[line - 1].encode()[:offset].decode())))
        for path, line, offset in spots
        if path in files
        for name, lines in [files[path]]
    ]
