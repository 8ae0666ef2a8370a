from compat._tools.findings.report import Finding, GradFacts, Site

MIXED = """\
import compat
from flax import nnx
nnx.grad(f)
nnx.state(m)
nnx.grad(g)
nnx.set_graph_mode(False)
nnx.state(n)
"""


def test_the_worst_comes_first_and_advice_is_folded(project):
    project.write(MIXED, "z.py")
    result = project.rewrite(MIXED, "--select=NC140,NC301,NC203,NC304")
    assert [line.partition("]")[0] for line in result.out.splitlines()] == [
        "Rewrote a.py",
        "Rewrote z.py",
        "a.py:6: NC304 [will fail",
        "z.py:6: NC304 [will fail",
        *(f"{name}.py:{line}: NC203 [changes numbers" for name in "az" for line in (4, 7)),
        "a.py:3: NC140 [advice",
        "  and 3 more like it: a.py:5, z.py:3, z.py:5",
    ]
    assert "10 findings left to you (will fail: 2, changes numbers: 4, advice: 4)." in result.err


def test_advice_can_be_unfolded(project):
    assert project.rewrite(MIXED, "--unfold").out.count("NC140 [advice]") == 2


def test_every_pin_is_named(project):
    project.write("import compat\ncompat.grad(f)\ncompat.vjp(f, m)\n")
    gradient = {"file": "a.py", "findings": [Finding(code="NC140")]}
    sites = [
        Site(**gradient, line=2, transform="grad", needs="tree", grad=GradFacts(modules=True)),
        Site(**gradient, line=3, transform="vjp", needs="legacy"),
    ]
    out = project.run(".", project.audit(sites=sites), "--check").out
    assert "a.py:3: NC140 [advice] vjp is pinned" in out
    out = project.run(".", project.audit(sites=sites), "--ignore=NC140").out
    assert "a.py:2: NC302 [advice] grad is pinned: it has no wrt=" in out


def test_each_pin_is_named_in_a_file_that_was_never_loaded(project):
    project.write("import compat\ncompat.jit(f)\ncompat.jit(g)\n")
    project.write("", "main.py")
    assert "1 more like it: a.py:3" in project.migrate(project.audit(loaded=["main.py"])).out
