import json

import pytest

IMPORTS = "%pip install flax\n!nvidia-smi \\\n  -L\nfiles = !ls\nfrom flax import nnx\nnnx.Param?"
TIMED = "%%time\nif x:\n    %cd /\ny = (7\n% 2)\nf = nnx.jit(f)  # é <b>"
SHELL = "%%bash\necho 'nnx.jit(f)"


def notebook(*sources, as_lines=True, **dump):
    cells = [
        {
            "cell_type": "code",
            "metadata": {"source": 1.10},
            "outputs": [{"output_type": "stream", "text": ["nnx.jit(f)\n"]}],
            "source": source.splitlines(keepends=True) if as_lines else source,
        }
        for source in sources
    ]
    cells.append({"cell_type": "markdown", "source": ["nnx.jit(f)"]})
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, **dump)


@pytest.mark.parametrize(
    "style",
    [
        {"indent": 1, "ensure_ascii": False},
        {"indent": "\t"},
        {"separators": (",", ":")},
        {"as_lines": False},
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_code_changes(project, style, newline):
    path = project.write(notebook(IMPORTS, TIMED, SHELL, **style).replace("\n", newline), "n.ipynb")
    assert project.run(".").status == 1
    imports = IMPORTS.replace("from flax", "import compat\nfrom flax")
    expected = notebook(imports, TIMED.replace("nnx.", "compat."), SHELL, **style)
    assert path.read_bytes() == expected.replace("\n", newline).encode()
    assert project.run(".").status == 0


def test_an_import_that_ends_a_cell_can_go(project):
    path = project.write(notebook("import compat\nfrom flax import nnx", "nnx.jit(f)"), "n.ipynb")
    project.run(".")
    assert path.read_text() == notebook("import compat\n", "compat.jit(f)")


def test_findings_name_the_cell(project):
    project.write(notebook("from flax import nnx", "x = 1\nnnx.state(m)"), "n.ipynb")
    assert project.run(".").notes == ["n.ipynb:cell 2:2: NC203"]


def test_an_optimizer_used_in_a_magic_keeps_its_interface(project):
    made = "import optax\nfrom flax import nnx\nm = M()\no = nnx.Optimizer(m, optax.sgd(1))\n"
    path = project.write(notebook(made + "o.update(g)\n%time o.update(g)"), "n.ipynb")
    project.run(".")
    assert "compat.OldOptimizer(m, optax.sgd(1))" in path.read_text()
    assert path.read_text().count("o.update(g)") == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (notebook("from flax import nnx", "x = 1\nnnx.jit(f"), "does not parse: cell 2, line 2"),
        (notebook("from flax import nnx")[:-9], "is not valid JSON"),
        ('{"worksheets": ["flax"]}', "is not a notebook of format 4"),
        ('{"cells": [{"cell_type": "code", "source": [1, "flax"]}]}', "is not a notebook"),
    ],
)
def test_a_broken_notebook_is_named_and_left(project, content, cause):
    path = project.write(content, "n.ipynb")
    result = project.run(".")
    assert (result.status, path.read_text()) == (2, content)
    assert f"n.ipynb: error: {cause}" in result.err


@pytest.mark.parametrize("odd", ["  x = 1\n  y = 2", ">>> x = 1", 'd["a"] = !ls', "see above (!"])
def test_an_odd_cell_blocks_nothing(project, odd):
    path = project.write(notebook(odd, "from flax import nnx\nnnx.jit(f)"), "n.ipynb")
    assert project.run(".").status == 1
    assert path.read_text() == notebook(odd, "import compat\ncompat.jit(f)")


@pytest.mark.parametrize("margin", ["  ", "\t", ">>> ", "In [1]: "])
def test_a_pasted_cell_is_rewritten_behind_its_margin(project, margin):
    cell = "~from flax import nnx\n~nnx.Param, nnx.state(m)".replace("~", margin)
    path = project.write(notebook(cell), "n.ipynb")
    assert project.run(".").notes == ["n.ipynb:cell 1:3: NC203"]
    new = cell.replace("nnx.state", "compat.state")
    assert path.read_text() == notebook(f"{margin}import compat\n{new}")


def test_a_broken_cell_that_uses_flax_is_named_and_keeps_its_import(project):
    path = project.write(notebook("from flax import nnx\nnnx.jit(f)", "nnx.vmap(f"), "n.ipynb")
    result = project.run(".")
    assert (result.status, "does not parse: cell 2" in result.err) == (2, True)
    first = "import compat\nfrom flax import nnx\ncompat.jit(f)"
    assert path.read_text() == notebook(first, "nnx.vmap(f")
