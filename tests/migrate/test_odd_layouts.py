"""An edit fits the text around it."""

import sys

import pytest

HEAD = "import compat\nfrom flax import nnx\nnnx.with_partitioning(f, None, eager_sharding=False)\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("def f(): return(a or b).sharding", "def f(): return compat.old_sharding((a or b))"),
        ("(x.to_variable)()", "compat.to_variable(x)"),
        ("(x.kernel  # why\n  .sharding)", "(compat.old_sharding(x.kernel  # why\n  ))"),
        ("(nnx  # why\n  .jit)(f)", "(  # why\n  compat.jit)(f)"),
        ("match y:\n    case x.sharding: ...", None),
        *[("def f[nnx](x): return nnx.jit(x)", None)] * (sys.version_info >= (3, 12)),
    ],
)
def test_the_result_means_the_same(project, before, after):
    result = project.rewrite(f"{HEAD}{before}\n", "--from-flax=0.10.7")
    assert result.text == f"{HEAD}{after or before}\n"


def test_metadata_of_the_same_name_does_not_put_off_a_rewrite(project):
    text = (
        "class M(nnx.Module):\n    def __init__(self): self.n = nnx.Variable(0)\n"
        "    def f(self): self.n += 1\nclass V(nnx.Variable):\n    def f(self): self.n = 1\n"
    )
    assert "self.n.value += 1" in project.rewrite(HEAD + text).text
