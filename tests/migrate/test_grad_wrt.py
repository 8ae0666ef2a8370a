import pytest

from compat._tools.findings.report import GradFacts, Site

HEAD = "import compat\nfrom flax import nnx\nclass Net(nnx.Module): ...\n"


@pytest.mark.parametrize(
    "template",
    [
        "def loss(m: Net): ...\nX.grad(loss{})\n",
        "def loss(x, m: nnx.Linear): ...\nX.value_and_grad(loss, argnums=1{})\n",
        "X.grad(lambda m: m(x).sum(){})\n",
        "model = Net()\nX.grad(loss{})(model)\n",
        "def step(model: Net): X.grad(loss, has_aux=True{})(model, x)\n",
        "@X.grad(has_aux=True{})\ndef loss(m: Net): ...\n",
    ],
)
def test_a_proved_module_gets_wrt(project, template):
    result = project.rewrite(HEAD + template.replace("X", "nnx").format(""))
    assert result.text == HEAD + template.replace("X", "compat").format(", wrt=nnx.Param")
    assert result.notes == []


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("nnx.DiffState(0, LoRA)", "0, wrt=LoRA"),
        ("nnx.DiffState(argnum=1, filter=(A, B))", "1, wrt=(A, B)"),
        ("(nnx.DiffState(0, A), nnx.DiffState(2, A))", "(0, 2), wrt=A"),
        ("named", "named.argnum, wrt=named.filter"),
    ],
)
def test_a_simple_diff_state_becomes_wrt(project, before, after):
    head = HEAD + "named = nnx.DiffState(0, A)\n"
    result = project.rewrite(f"{head}nnx.grad(f, argnums={before})\n")
    assert result.text == f"{head}compat.grad(f, argnums={after})\n"


def test_param_is_imported_if_need_be(project):
    result = project.rewrite("from flax.nnx import grad\n@grad\ndef f(m): return m(1)\n")
    assert result.text == (
        "import compat\nfrom flax import nnx\n@compat.grad(wrt=nnx.Param)\ndef f(m): return m(1)\n"
    )


@pytest.mark.parametrize(
    "call",
    [
        "grad(loss)(anything)",
        "grad(lambda w: w.value ** 2)",
        "grad(lambda x, m: m(x))",
        "grad(lambda m: m(x), argnums=n)",
        "grad(lambda m: m(x), **options)",
        "grad(f, argnums=(nnx.DiffState(0, A), nnx.DiffState(1, B)))",
        "grad(f, argnums=(0, nnx.DiffState(1, B)))",
    ],
)
def test_an_unproved_gradient_is_reported(project, call):
    result = project.rewrite(f"{HEAD}nnx.{call}\n")
    assert (result.text, result.notes) == (f"{HEAD}compat.{call}\n", ["a.py:4: NC140"])


@pytest.mark.parametrize(
    ("facts", "options", "added"),
    [
        (GradFacts(modules=True), [], ", wrt=nnx.Param"),
        (GradFacts(modules=False), [], ""),
        (GradFacts(modules=True, wrt_is_equivalent=False), [], ", graph=True, graph_updates=True"),
        (GradFacts(modules=True, diff_state=True), [], ", graph=True, graph_updates=True"),
        (GradFacts(modules=True), ["--ignore=grad-wrt"], ", graph=True, graph_updates=True"),
    ],
)
def test_the_audit_decides(project, facts, options, added):
    project.write(HEAD + "nnx.grad(loss)\n")
    site = Site(**project.at("nnx.^grad"), transform="grad", needs="tree", grad=facts)
    result = project.migrate(project.audit(sites=[site]), *options)
    assert result.text == f"{HEAD}compat.grad(loss{added})\n"
