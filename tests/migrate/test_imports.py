import ast
import itertools

import pytest

NNX = "from flax import nnx\n"
CALL, MOVED = "nnx.jit(f)\n", "compat.jit(f)\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (NNX + CALL + "nnx.Param\n", "import compat\n" + NNX + MOVED + "nnx.Param\n"),
        (NNX + CALL + "x: 'nnx.Param'\n", "import compat\n" + NNX + MOVED + "x: 'nnx.Param'\n"),
        ("import compat\n" + NNX + CALL, "import compat\n" + MOVED),
        (NNX + "import compat as c\n" + CALL, "import compat as c\nc.jit(f)\n"),
        ("from flax import nnx  # noqa: E402\n" + CALL, "import compat  # noqa: E402\n" + MOVED),
        ("import compat\nfrom flax import nnx  # why\n" + CALL, "import compat\n# why\n" + MOVED),
        ("import os; " + NNX + CALL, "import os; import compat\n" + MOVED),
        (
            "from flax import nnx, struct\n" + CALL,
            "import compat\nfrom flax import struct\n" + MOVED,
        ),
        (f"def f():\n\t{NNX}\t{CALL}", f"def f():\n\timport compat\n\t{MOVED}"),
        (
            f"def f():\n  {NNX}  {CALL}def g():\n  {NNX}  {CALL}",
            f"def f():\n  import compat\n  {MOVED}def g():\n  import compat\n  {MOVED}",
        ),
        (f"import compat\nif x:\n  {NNX}{CALL}", f"import compat\nif x:\n  pass\n{MOVED}"),
        (
            f"def load():\n  global nnx\n  {NNX}def f(): return nnx.Param, {CALL}",
            f"import compat\ndef load():\n  global nnx\n  {NNX}def f(): return nnx.Param, {MOVED}",
        ),
        (
            "from flax.nnx import jit\nfrom flax.nnx import vmap\njit(vmap(f))\n",
            "import compat\ncompat.jit(compat.vmap(f))\n",
        ),
        (
            NNX + "__all__ = ['nnx']\n" + CALL,
            "import compat\n" + NNX + "__all__ = ['nnx']\n" + MOVED,
        ),
        (
            "from flax import nnx  # compat: ignore\n" + CALL,
            "import compat\nfrom flax import nnx  # compat: ignore\n" + MOVED,
        ),
    ],
)
def test_imports_are_added_and_pruned(project, before, after):
    assert project.rewrite(before).text == after


@pytest.mark.parametrize(
    "other",
    [
        "from . import compat\n",
        "from pandas import compat\n",
        "def g(compat): ...\n",
        "compat = 1\n",
        "from tools import *\ncompat.check()\ndef f(): ...\n",
    ],
)
def test_a_taken_name_is_avoided(project, other):
    result = project.rewrite(NNX + other + CALL)
    assert result.text == f"import compat as nnx_compat\n{other}nnx_{MOVED}"


def test_a_package_keeps_what_it_may_export(project):
    path = project.write(NNX + CALL, "pkg/__init__.py")
    project.run(".")
    assert path.read_text() == "import compat\n" + NNX + MOVED


@pytest.mark.parametrize(
    "layout",
    [
        "{}, {}, {}",
        "{}, \\\n    {}, \\\n    {}",
        "({},\n    {}, {})",
        "({}\n    , {}  # two\n    , {})",
        "(\n    {},  # one\n    {},  # two\n    {}\n)",
        "(\n    {},\n    {}, {},\n)",
    ],
)
def test_any_part_of_an_import_list_can_go(project, layout):
    for names in itertools.product(("jit", "Param"), ("vmap", "Module"), ("scan", "Rngs")):
        uses = "".join(f"{name}(f)\n" for name in names)
        text = project.rewrite(f"from flax.nnx import {layout.format(*names)}\n{uses}").text
        imports = [node for node in ast.parse(text).body if isinstance(node, ast.ImportFrom)]
        kept = [alias.name for node in imports for alias in node.names]
        assert kept == [name for name in names if name.istitle()]
        assert text.count("#") == layout.count("#")
        assert all(line.strip() for line in text.splitlines())


@pytest.mark.parametrize(
    ("other", "stays"),
    [
        ("import flax\nflax.nnx.Module\n", True),
        ("import flax as f\nf.nnx.bridge.ToNNX\n", True),
        ("import flax.nnx\nflax.nnx.Module\n", False),
        ("import flax\nflax.struct, flax.nnx.vmap(f)\n", False),
    ],
)
def test_the_import_that_loads_nnx_stays(project, other, stays):
    assert (NNX in project.rewrite(NNX + other + CALL).text) == stays


def test_the_import_that_loads_nnx_for_another_file_stays(project):
    project.write("import flax\nclass Net(flax.nnx.Module): ...\n", "b.py")
    assert NNX in project.rewrite(NNX + "import b\n" + CALL).text
