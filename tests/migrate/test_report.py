import dataclasses
import json
import re

import pytest

from compat._tools.errors import ToolError
from compat._tools.findings import report as r
from compat._tools.findings.codes import Code, parse_codes
from compat._tools.migrate.evidence import Records
from compat._tools.syntax.positions import Position

AT = {"file": "src/train.py", "line": 3, "column": 5}
REPORT = r.Report(
    sites=[
        r.Site(
            **AT,
            transform="grad",
            needs="shared",
            findings=[r.Finding(code="NC101", paths=["model.a", "model.b"])],
            grad=r.GradFacts(modules=True),
            optimizers=[r.Location(**AT)],
        )
    ],
    not_exercised=[r.IdleSite(**AT, name="jit")],
    graph_calls=[r.GraphCall(**AT, name="state", needs_graph=True)],
    optimizers=[r.OptimizerRecord(**AT, uses=[r.OptimizerUse(**AT, kind="update")])],
    containers=[r.ContainerRecord(**AT, class_name="MLP", attribute="layers", kind="list")],
    files={"src/train.py": r.FileRecord(sha256=r.content_hash(b""))},
    environment=r.Environment(flax_copies_state=True),
)


def test_a_report_moves_with_its_project(tmp_path):
    (tmp_path / "old/out").mkdir(parents=True)
    report = dataclasses.replace(REPORT, root=str(tmp_path / "old"))
    r.write_report(report, tmp_path / "old/out/audit.json")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert r.read_report(moved / "out/audit.json") == dataclasses.replace(REPORT, root=str(moved))


def test_unknown_keys_are_ignored_and_the_column_is_optional(tmp_path):
    document = json.loads(r.to_json(REPORT)) | {"later": 1}
    del document["sites"][0]["column"]
    (tmp_path / "a.json").write_text(json.dumps(document))
    sites = Records(r.read_report(tmp_path / "a.json").sites, "src/train.py")
    assert [len(sites.at(Position(line, 40))) for line in (3, 4)] == [1, 0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(version=2), "its version is 2"),
        (lambda d: d.pop("version"), 'an object with a "version"'),
        (lambda d: d.pop("files"), "missing required field `files`"),
        (lambda d: d.update(files={}), "'src/train.py' has no hash"),
        (lambda d: d.update(sites={}), "Expected `array`, got `object` - at `$.sites`"),
        (lambda d: d["sites"][0].update(line="3"), "`int`, got `str` - at `$.sites[0].line`"),
        (lambda d: d["sites"][0].update(line=True), "`int`, got `bool` - at `$.sites[0].line`"),
        (lambda d: d["sites"][0].update(line=0), "below 1"),
        (lambda d: d["sites"][0].update(needs="graph"), "'graph' - at `$.sites[0].needs`"),
    ],
)
def test_a_damaged_report_names_the_value(tmp_path, damage, message):
    document = json.loads(r.to_json(REPORT))
    damage(document)
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(ToolError, match=re.escape(message)):
        r.read_report(tmp_path / "a.json")


@pytest.mark.parametrize("content", [b"", b'{"version": 1', b"\xff\x00\xfe", b"[" * 10**6], ids=len)
def test_what_is_not_json_is_refused(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ToolError, match="not the JSON of"):
        r.read_report(tmp_path / "a.json")


def test_missing_paths_are_named(tmp_path):
    with pytest.raises(ToolError, match="cannot read the audit: No such file"):
        r.read_report(tmp_path / "a.json")
    with pytest.raises(ToolError, match="cannot write the audit: No such file"):
        r.write_report(REPORT, tmp_path / "missing/a.json")


def test_codes_are_chosen_by_id_prefix_or_name():
    assert len({code.id for code in Code}) == len(Code.__members__)
    assert parse_codes("nc201, NC14,pin-mode") == {
        Code.OLD_OPTIMIZER,
        Code.GRAD_WRT,
        Code.LEGACY_CUSTOM_VJP,
        Code.PIN_MODE,
    }
    with pytest.raises(ToolError, match="unknown code 'NC9'"):
        parse_codes("NC9")
