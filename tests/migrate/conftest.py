import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from compat._tools.cli.main import main
from compat._tools.findings import report


@dataclass
class Result:
    status: int
    out: str
    err: str
    text: str = ""

    @property
    def notes(self):
        """Each finding as `file:line: CODE`, by its place and whatever its class."""
        lines = (line for line in self.out.splitlines() if ": NC" in line)
        notes = [line[: line.index(": NC") + 7] for line in lines]
        return sorted(notes, key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(9), n[:-7]))


class Project:
    """A folder that is the working directory, and `compat migrate` run on it in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def write(self, content, name="a.py"):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def at(self, text, name="a.py"):
        """The location of the `^` in `text`, which must occur in the file."""
        before, after = text.split("^")
        content = Path(name).read_text("utf-8")
        lines = content[: content.index(before + after) + len(before)].split("\n")
        return {"file": name, "line": len(lines), "column": len(lines[-1]) + 1}

    def audit(self, *, copies=False, loaded=None, **records):
        """Write an audit of the files as they are, and return the option that names it."""
        paths = map(Path, loaded) if loaded else Path().rglob("*.py")
        files = {
            path.as_posix(): report.FileRecord(sha256=report.content_hash(path.read_bytes()))
            for path in paths
        }
        environment = report.Environment(flax_copies_state=copies)
        audit = report.Report(files=files, environment=environment, **{"sites": [], **records})
        report.write_report(audit, Path("audit.json"))
        return "--audit=audit.json"

    def run(self, *arguments):
        status = main(["migrate", *arguments])
        return Result(status, *self._capsys.readouterr())

    def migrate(self, *options):
        """Migrate the folder without errors, and check that a second run changes nothing."""
        result = self.run(".", *options)
        assert result.status in (0, 1), result.err
        result.text = Path("a.py").read_bytes().decode()
        for repeated in {options, tuple(o for o in options if not o.startswith("--audit"))}:
            again = self.run(".", *repeated)
            assert again.status == 0, again.out + again.err
        return result

    def rewrite(self, text, *options):
        self.write(text)
        return self.migrate(*options)


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Project(capsys)
