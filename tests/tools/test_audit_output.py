import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from compat._tools.audit import runner
from compat._tools.findings.codes import Code
from compat._tools.findings.report import content_hash, read_report

MIXED = """
    nnx.jit(lambda m: 1)(Gain())
    nnx.jit(lambda m: 1)(Tied())
    print("result")
"""


@pytest.mark.parametrize(("require", "status"), [("shared", 0), ("tree", 1)])
def test_require_sets_the_exit_status(shell, require, status):
    out = shell.audit(MIXED, "--require", require, status=status).out
    assert out.startswith("result\n")
    assert out.index("main.py:3") < out.index("main.py:2")
    assert out.endswith("1 of 2 sites are ready for tree mode (1 needs shared mode).\n")


@pytest.mark.slow
def test_json_has_stdout_to_itself_and_records_hashes(shell):
    shell.write(MIXED)
    result = shell.python("-m", "compat", "audit", "--format=json", "--output=a.json", "main.py")
    assert [site["needs"] for site in json.loads(result.out)["sites"]] == ["tree", "shared"]
    assert "result" in result.err
    file = read_report(Path("a.json")).files["main.py"]
    assert file.sha256 == content_hash(Path("main.py").read_bytes())


def test_paths_and_names_stay_text(shell):
    shell.write("\nnnx.jit(lambda d: 1)(dict.fromkeys(['[red]', '%\\n'], Gain()))", "[b]a,b.py")
    text = shell.compat("audit", "[b]a,b.py").out
    assert "[b]a,b.py:2" in text and "d['[red]']" in text
    _, annotation, _ = shell.compat("audit", "--format=github", "[b]a,b.py").out.splitlines()
    assert annotation.startswith("::warning file=[b]a%2Cb.py,line=2,title=Needs shared mode::")
    assert "d['%25\\n']" in annotation


@pytest.mark.parametrize("ending", ["1 / 0", "raise SystemExit(1)", "raise KeyboardInterrupt"])
def test_a_crash_keeps_the_findings_so_far(shell, ending):
    result = shell.audit(f"{MIXED}    {ending}\n    nnx.vmap(abs)(X)", status=2)
    assert (len(result.verdicts), result.idle) == (2, [(6, "vmap")])
    assert not result.report["completed"]
    assert "The program failed" in result.out


def test_the_program_may_move_and_edit_itself(shell):
    result = shell.audit("""
        import os, time
        time.sleep(0.02)
        with open(__file__, "a") as own: own.write("# edited")
        os.mkdir("elsewhere"); os.chdir("elsewhere")
    """)
    assert read_report(Path("../audit.json")).files["main.py"].sha256 == ""
    assert "main.py: changed while the program ran" in result.err


@pytest.mark.parametrize("output", ["missing/audit.json", ".", os.devnull])
def test_a_bad_output_is_refused_before_the_run(shell, output):
    shell.write(MIXED)
    result = shell.compat("audit", "--output", output, "main.py")
    assert (result.status, result.out) == (2, "")
    assert "cannot write the audit" in result.err


@pytest.mark.parametrize("output", ["main.py", "train.py", "config.json"])
def test_only_an_earlier_report_is_overwritten(shell, output):
    shell.audit(MIXED)
    shell.write("print('my work')", "train.py")
    Path("config.json").write_text('{"version": 1}')
    before = Path(output).read_bytes()
    result = shell.compat("audit", "--output", output, "main.py")
    assert (result.status, result.out, Path(output).read_bytes()) == (2, "", before)
    assert "exists and is no audit" in result.err
    assert shell.audit("\nnnx.jit(abs)(1)").verdicts == [(2, "jit", "tree")]


def test_a_file_that_the_program_writes_is_kept_and_so_is_the_report(shell):
    shell.audit(f"{MIXED}    open('audit.json', 'w').write('my results')", status=2)
    (spare,) = Path().glob("audit-*.json")
    assert (Path("audit.json").read_text(), len(read_report(spare).sites)) == ("my results", 2)


@pytest.mark.parametrize("marker", [".git", "GITHUB_WORKSPACE"])
def test_an_annotation_has_its_own_line_and_the_path_from_the_root(shell, monkeypatch, marker):
    shell.write(MIXED + "    print('50%', end='')", "models/main.py")
    if marker == ".git":
        Path(marker).mkdir()
    else:
        monkeypatch.setenv(marker, str(Path.cwd()))
    monkeypatch.chdir("models")
    lines = shell.compat("audit", "--format=github", "main.py").out.splitlines()
    assert lines[1] == "50%"
    assert lines[2].startswith("::warning file=models/main.py,line=3,")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("audit --output=audit.json main.py", 0),
        ("audit --output=audit.json main.py", 100_000),
        ("audit --format=json main.py", 0),
        ("verify --against=before.rec main.py", 0),
        ("audit main.py", 1),
        ("record --output=before.rec main.py", 1),
        ("migrate --diff .", 0),
        ("--help", 0),
    ],
)
def test_a_closed_pipe_gives_no_traceback(shell, monkeypatch, command, printed):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    shell.record(f"\ncompat.jit(abs)(1.0), nnx.clone(Gain()); print(end='x' * {printed})")
    read, write = os.pipe()
    os.close(read)
    words = [sys.executable, "-m", "compat", *command.split()]
    done = subprocess.run(words, stdout=write, stderr=subprocess.PIPE, text=True)
    os.close(write)
    assert (done.returncode, "Error" in done.stderr) == (2, False), done.stderr
    assert Path("audit.json").exists() == ("audit.json" in command)


def test_a_long_run_shows_that_it_is_audited(shell, monkeypatch):
    monkeypatch.setattr(runner, "HEARTBEAT_SECONDS", 0.01)
    result = shell.audit("\nnnx.jit(abs)(1); import time; time.sleep(0.3)")
    assert "still watching, 1 call at 1 site so far" in result.err


@pytest.mark.slow
def test_a_test_suite_can_be_audited(shell):
    shell.write("\ndef test_it():\n    assert nnx.jit(lambda m: m(1.0))(Tied()) == 9", "test_a.py")
    options = "-m", "pytest", "-q", "-W", "error::pytest.PytestWarning"
    result = shell.python("-m", "compat", "audit", "--output=audit.json", *options)
    assert result.status == 0, result.out + result.err
    assert result.verdicts == [(3, "jit", "shared", "NC101")]


@pytest.mark.parametrize("code", Code, ids=lambda code: code.id)
def test_each_code_is_explained(code):
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text("utf-8")
    sections = dict(re.findall(r"^### (.*)\n\n((?:[^#\n].*\n|\n)+)", page, re.MULTILINE))
    assert "Fix" in sections[f"{code.id} {code.slug}"]
