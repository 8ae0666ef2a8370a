import pytest

from compat._tools.api_names import FUNCTIONS

NNX = "from flax import nnx\n"


def test_every_function_moves(project):
    calls = "".join(f"X.{name}(f)\n" for name in sorted(FUNCTIONS))
    result = project.rewrite(NNX + calls.replace("X", "nnx"))
    assert result.text == "import compat\n" + calls.replace("X", "compat")
    assert result.status == 1


@pytest.mark.parametrize(
    ("imports", "jit"),
    [
        ("from flax import nnx", "nnx.jit"),
        ("import flax.nnx as x", "x.jit"),
        ("import flax", "flax.nnx.jit"),
        ("import flax.nnx", "flax.nnx.jit"),
        ("from flax.nnx import jit", "jit"),
        ("from flax.nnx import jit as fast", "fast"),
    ],
)
def test_every_spelling_and_form_moves(project, imports, jit):
    program = """\
from functools import partial
{imports}

@{jit}  # why
@{jit}( donate_argnums = 0 )
@partial({jit}, static_argnums=1)
def f(): return {jit}(g), [{jit}]
"""
    result = project.rewrite(program.format(imports=imports, jit=jit))
    assert result.text == program.format(imports="import compat", jit="compat.jit")


def test_flax_legacy_names_stay_legacy(project):
    result = project.rewrite(
        NNX + "@nnx.compat.jit\ndef f(m): return nnx.compat.state(m), nnx.compat.grad(g)\n"
        "t is nnx.compat.vmap\n"
    )
    legacy = "graph=True, graph_updates=True"
    assert result.text == (
        f"import compat\n{NNX}@compat.jit({legacy})\n"
        f"def f(m): return compat.state(m, graph=True), compat.grad(g, {legacy})\n"
        "t is nnx.compat.vmap\n"
    )
    assert result.notes == ["a.py:5: NC301"]


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (NNX + "def f(nnx): return nnx.jit(g)\n", []),
        (NNX + "x = 'nnx.jit(f)'  # nnx.jit(f)\nnnx.relu(x)\n", []),
        (NNX + "from jax import jit\njit(f)\n", []),
        (NNX + "nnx.jit(f)  # compat: ignore\n", []),
        (NNX + "nnx.jit(\n    f,\n)  # noqa # compat: ignore\n", []),
        ("from flax.nnx import *\njit(f)\n", ["a.py:1: NC301"]),
        (
            "try:\n from flax.nnx import jit\nexcept ImportError:\n from jax import jit\njit(f)\n",
            ["a.py:5: NC301"],
        ),
    ],
)
def test_left_alone(project, text, notes):
    result = project.rewrite(text)
    assert (result.text, result.notes, result.status) == (text, notes, 0)


@pytest.mark.parametrize(
    "body",
    [
        "nnx.jit = logged(nnx.jit)",
        "a, nnx.jit = pair; nnx.jit(f)",
        "with patch() as nnx.jit: nnx.jit(f)",
        "nnx.graph.flatten(model, ref_index=seen)",
    ],
)
def test_a_function_that_compats_cannot_replace_is_reported(project, body):
    result = project.rewrite(f"from flax import nnx\n{body}\n")
    assert (result.status, result.notes) == (0, ["a.py:2: NC301"])


def test_a_deleted_name_stays_imported(project):
    text = project.rewrite("from flax.nnx import jit\njit(f)\ndel jit\n").text
    assert text == "import compat\nfrom flax.nnx import jit\ncompat.jit(f)\ndel jit\n"
