"""Work out what becomes of one file, without writing it."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from compat._tools.findings.codes import Code
from compat._tools.findings.report import Location, Report, content_hash
from compat._tools.migrate.editing.edits import Edit
from compat._tools.migrate.evidence import Evidence, audited_names, place
from compat._tools.migrate.files.document import Document, PythonFile
from compat._tools.migrate.files.notebook import Notebook
from compat._tools.migrate.neighbours import Neighbours
from compat._tools.migrate.rewrite import Note, Rewrite
from compat._tools.migrate.rules import RULES
from compat._tools.migrate.rules.changed_api.flax_changes import CHANGES
from compat._tools.migrate.rules.eager_sharding import reads_annotations
from compat._tools.migrate.rules.pin_mode import open_sites
from compat._tools.migrate.written_for import WrittenFor
from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import SourceError, parse, parse_quietly

MAX_FILE_BYTES = 200_000_000
"""A notebook's outputs can be large."""
MAX_CODE_CHARACTERS = 1_000_000

# Each starts with a plain word, which `re` finds many times faster than a choice or a boundary.
_MENTIONS = [
    re.compile(rb"flax\b(?<!\wflax)"),
    re.compile(rb"import(?<![\w.]import)[ \t]+compat\b"),
    re.compile(rb"from(?<![\w.]from)[ \t]+compat\b"),
]

_SHARDING = re.compile(rb"\.sharding\b(?<!jax\.sharding)")
_ATTRIBUTES = [
    name[1:] for c in CHANGES if not c.needs_release for name in c.names.split() if name[0] == "."
]
_MAY_USE_NNX = re.compile(rf"\b(?:nnx|compat|{'|'.join(_ATTRIBUTES)})\b")
"""Without an audit, no rule has anything to say of other code, such as that for Linen alone."""


@dataclass(frozen=True)
class Migration:
    """Of one file."""

    path: Path
    document: Document
    edits: list[Edit]
    notes: list[Note]
    old: bytes
    new: bytes


class Migrator:
    """Its methods raise SourceError or OSError for a file that must be left alone."""

    def __init__(
        self, report: Report | None, codes: frozenset[Code], written_for: WrittenFor
    ) -> None:
        self._written_for = written_for
        self._report = report
        self._codes = codes
        self._neighbours = Neighbours()
        self._names = audited_names(report) if report else {}
        self._recorded = {record.file for record in report.locations()} if report else set()

    def audited_name(self, path: Path) -> str | None:
        return self._names.get(path.resolve())

    def is_relevant(self, path: Path) -> bool:
        """Whether the file is worth parsing. Ask it of every file before anything else."""
        # So that a file saved as UTF-16, and a line inside JSON, match too.
        text = _read(path).replace(b"\0", b"").replace(b"\\n", b"\n")
        self._neighbours.add(path, text)
        is_recorded = self.audited_name(path) in self._recorded
        return (
            is_recorded
            or self._may_read_annotations(text)
            or any(m.search(text) for m in _MENTIONS)
        )

    def _may_read_annotations(self, text: bytes) -> bool:
        """A helper that is handed a Variable need not import Flax."""
        return reads_annotations(self._written_for) and _SHARDING.search(text) is not None

    def inspect(self, path: Path, modules: set[str]) -> Rewrite | None:
        """The file, before any rule has run.

        None if the audit no longer describes it, or never did and it names none of `modules`.
        """
        content = _read(path)
        if self._is_stale(path, content):
            return None
        document = open_document(path, content)
        if not self.audited_name(path) and not any(name in document.code for name in modules):
            return None
        return self._start(path, document, self._evidence(path), {})

    def work_out(self, path: Path, held_optimizers: Mapping[Location, str]) -> Migration:
        old = _read(path)
        document = open_document(path, old)
        reads = self._neighbours.has_annotations and self._may_read_annotations(old)
        if self._report is None and not reads and not _MAY_USE_NNX.search(document.code):
            _check_size(document)
            parse(document.code)
            return Migration(path, document, [], [], old, old)
        is_stale = self._is_stale(path, old)
        evidence = None if is_stale else self._evidence(path)
        rewrite = self._start(path, document, evidence, held_optimizers)
        self._apply_rules(rewrite)
        edits = rewrite.finish(may_prune=not self._neighbours.exports_everything(path))
        if is_stale:  # As it is after an earlier run with the same audit.
            if edits or self._lacks_pins(path, rewrite):
                raise SourceError("has changed since the audit; run `compat audit` again")
            return Migration(path, document, [], [], old, old)
        new = document.edited(edits) if edits else old
        if edits:
            try:
                parse_quietly(open_document(path, new).code)
            except SyntaxError as error:
                cause = f"line {error.lineno} of the result would not parse: {error.msg}"
                raise SourceError(f"was not rewritten, because {cause}") from error
        return Migration(path, document, edits, sorted(rewrite.notes), old, new)

    def findings(self, path: Path) -> list[Note]:
        """What the rules say of an audited file, whether they would mend it or not."""
        assert self._report is not None
        held = {place(record): "nothing is rewritten" for record in self._report.optimizers}
        rewrite = self._start(path, open_document(path, _read(path)), self._evidence(path), held)
        self._apply_rules(rewrite)
        return sorted(rewrite.notes | rewrite.mended)

    def _apply_rules(self, rewrite: Rewrite) -> None:
        for code, rule in RULES.items():
            if code in self._codes:
                rule.apply(rewrite)

    def _evidence(self, path: Path) -> Evidence | None:
        return Evidence(self._report, self.audited_name(path)) if self._report else None

    def _is_stale(self, path: Path, content: bytes) -> bool:
        name = self.audited_name(path)
        if self._report is None or name is None:
            return False
        return self._report.files[name].sha256 != content_hash(content)

    def _lacks_pins(self, path: Path, rewrite: Rewrite) -> bool:
        """Whether more calls follow the context than the audit found ready for tree mode."""
        evidence = self._evidence(path)
        assert evidence is not None
        unpinned = Counter(site.name for site in open_sites(rewrite))
        return Code.PIN_MODE in self._codes and bool(unpinned - evidence.ready_calls())

    def _start(
        self,
        path: Path,
        document: Document,
        evidence: Evidence | None,
        held: Mapping[Location, str],
    ) -> Rewrite:
        _check_size(document)
        return Rewrite(
            Source(document.code),
            codes=self._codes,
            evidence=evidence,
            written_for=self._written_for,
            held_optimizers=held,
            hidden_code=document.hidden_code,
            path=path,
            neighbours=self._neighbours,
        )


def _read(path: Path) -> bytes:
    if os.path.getsize(path) > MAX_FILE_BYTES:
        raise SourceError(f"is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    return path.read_bytes()


def _check_size(document: Document) -> None:
    if len(document.code) > MAX_CODE_CHARACTERS:
        raise SourceError(f"has more code than the limit of {MAX_CODE_CHARACTERS:,} characters")


def open_document(path: Path, content: bytes) -> Document:
    return Notebook(content) if path.suffix.lower() == ".ipynb" else PythonFile(content)
