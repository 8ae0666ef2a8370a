import pytest

from compat._tools.findings.report import Finding, GraphCall, Site

HEAD = "import functools, compat\nfrom flax import nnx\nnnx.Param\n"
LEGACY = "graph=True, graph_updates=True"


@pytest.mark.parametrize(
    ("needs", "call"),
    [
        ("tree", "compat.jit(f)"),
        ("shared", "compat.jit(f, graph=True, graph_updates=False)"),
        ("legacy", f"compat.jit(f, {LEGACY})"),
    ],
)
def test_a_site_gets_the_mode_that_it_needs(project, needs, call):
    project.write(HEAD + "nnx.jit(f)\n")
    audit = project.audit(sites=[Site(file="a.py", line=4, transform="jit", needs=needs)])
    assert project.migrate(audit).text == f"{HEAD}{call}\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("@X.jit\ndef f(): ...", f"@X.jit({LEGACY})\ndef f(): ..."),
        ("@X.jit()\ndef f(): ...", f"@X.jit({LEGACY})\ndef f(): ..."),
        ("functools.partial(X.vmap)", f"functools.partial(X.vmap, {LEGACY})"),
        ("X.cond(p, f, g, *(xs))", f"X.cond(p, f, g, *(xs), {LEGACY})"),
        ("alias = X.jit", f"alias = functools.partial(X.jit, {LEGACY})"),
        ("X.jit(X.clone)", f"X.jit(functools.partial(X.clone, graph=True), {LEGACY})"),
        ("X.jit(f,)", f"X.jit(f, {LEGACY},)"),
        ("X.jit(\n  f  # why\n)", f"X.jit(\n  f, {LEGACY}  # why\n)"),
        ("X.jit(\n\tf,  # why\n)", "X.jit(\n\tf,  # why\n\tgraph=True,\n\tgraph_updates=True,\n)"),
        ("X.jit(f, graph_updates=False)", "X.jit(f, graph_updates=False, graph=True)"),
        ("X.jit(f, graph=True)", f"X.jit(f, {LEGACY})"),
        ("X.clone(m for m in ms)", "X.clone((m for m in ms), graph=True)"),
        ("X.jit(f, graph=False)", "X.jit(f, graph=False)"),
        ("X.restore_rngs(b)", "X.restore_rngs(b)"),
    ],
)
def test_what_never_ran_is_pinned(project, before, after):
    project.write(HEAD + before.replace("X", "nnx"))
    assert project.migrate(project.audit()).text == HEAD + after.replace("X", "compat")


def test_two_sites_on_a_line_are_told_apart(project):
    project.write(HEAD + "é = nnx.jit(f), nnx.jit(g)\n")
    tied = Finding(code="NC101", paths=["m.a", "m.b"])
    sites = [
        Site(**project.at("^jit(f)"), transform="jit", needs="tree"),
        Site(**project.at("^jit(g)"), transform="jit", needs="legacy", findings=[tied]),
    ]
    result = project.migrate(project.audit(sites=sites))
    assert result.text == f"{HEAD}é = compat.jit(f), compat.jit(g, {LEGACY})\n"
    assert result.notes == ["a.py:4: NC101"]
    assert "(m.a, m.b)" in result.out


def test_graph_functions_are_pinned_for_shared_references(project):
    project.write(HEAD + "nnx.clone(tied)\nnnx.clone(plain)\n")
    calls = [
        GraphCall(file="a.py", line=4, name="clone", needs_graph=True),
        GraphCall(file="a.py", line=5, name="clone", needs_graph=False),
    ]
    result = project.migrate(project.audit(graph_calls=calls))
    assert result.text == HEAD + "compat.clone(tied, graph=True)\ncompat.clone(plain)\n"


def test_a_file_that_was_never_loaded_is_pinned(project):
    project.write("import compat\ncompat.jit(f)\n")
    project.write("", "main.py")
    result = project.migrate(project.audit(loaded=["main.py"]))
    assert result.text == f"import compat\ncompat.jit(f, {LEGACY})\n"
    assert result.notes == ["a.py:2: NC303"]
    assert "covers none of these files" in result.err


@pytest.mark.parametrize("use", ["t is X.jit\n", "X.jit(f, **options)\n"])
def test_what_cannot_be_pinned_is_reported(project, use):
    project.write(HEAD + use.replace("X", "nnx"))
    result = project.migrate(project.audit())
    assert (result.text, result.notes) == (HEAD + use.replace("X", "compat"), ["a.py:4: NC302"])


def test_an_alias_is_pinned_through_an_imported_partial(project):
    project.write("from flax.nnx import jit\nfast = jit\n")
    result = project.migrate(project.audit())
    assert result.text == (
        f"import compat\nimport functools\nfast = functools.partial(compat.jit, {LEGACY})\n"
    )
    assert result.notes == ["a.py:3: NC303"]


def test_flax_own_call_gets_no_keywords(project):
    project.write(HEAD + "nnx.jit(f)\n")
    assert project.migrate(project.audit(), "--ignore=NC301").status == 0
