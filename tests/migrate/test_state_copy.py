import pytest

from compat._tools.findings.report import GraphCall

PROGRAM = "X.state(m{0})\nX.split(m, ...{0})\nX.merge(*parts{0})\nX.state(m, copy=False)\n"


@pytest.mark.parametrize(("copies", "added"), [(True, ", copy=True"), (False, "")])
def test_calls_copy_if_the_audited_flax_did(project, copies, added):
    project.write("from flax import nnx\n" + PROGRAM.format("").replace("X", "nnx"))
    calls = [
        GraphCall(file="a.py", line=line, name=name, needs_graph=False)
        for line, name in enumerate(["state", "split", "merge", "state"], 2)
    ]
    result = project.migrate(project.audit(copies=copies, graph_calls=calls))
    assert result.text == "import compat\n" + PROGRAM.format(added).replace("X", "compat")
    assert result.notes == []


def test_without_an_audit_the_choice_is_the_users(project):
    result = project.rewrite("from flax import nnx\n" + PROGRAM.format("").replace("X", "nnx"))
    assert result.text == "import compat\n" + PROGRAM.format("").replace("X", "compat")
    assert result.notes == [f"a.py:{line}: NC203" for line in (2, 3, 4)]


@pytest.mark.parametrize(("version", "added"), [("0.10.7", ", copy=True"), ("0.11.0rc1", "")])
def test_the_named_flax_settles_it_without_an_audit(project, version, added):
    text = "from flax import nnx\n" + PROGRAM.format("").replace("X", "nnx")
    result = project.rewrite(text, f"--from-flax={version}")
    assert result.text == "import compat\n" + PROGRAM.format(added).replace("X", "compat")
    assert result.notes == []


@pytest.mark.parametrize("version", ["old", "0.12"])
def test_a_bad_or_contradicted_flax_is_refused(project, version):
    project.write("from flax import nnx\nnnx.state(m)\n")
    result = project.run(".", project.audit(copies=True), f"--from-flax={version}")
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: --from-flax")
