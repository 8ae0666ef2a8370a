import pytest

from compat._tools.api_names import Origin
from compat._tools.syntax.sites import Form, find_sites
from compat._tools.syntax.source import Source


@pytest.mark.parametrize(
    ("imports", "spelling", "origin"),
    [
        ("from flax import nnx", "nnx.jit", Origin.NNX),
        ("from flax import nnx as x", "x.jit", Origin.NNX),
        ("import flax.nnx as x", "x.jit", Origin.NNX),
        ("import flax", "flax.nnx.jit", Origin.NNX),
        ("import flax.nnx", "flax.nnx.jit", Origin.NNX),
        ("import flax.linen", "flax.nnx.jit", Origin.NNX),
        ("import flax, flax.nnx", "flax.nnx.jit", Origin.NNX),
        ("from flax.nnx import jit", "jit", Origin.NNX),
        ("from flax.nnx import jit as fast", "fast", Origin.NNX),
        ("from flax.experimental import nnx", "nnx.jit", Origin.NNX),
        ("from flax.nnx.transforms.compilation import jit", "jit", Origin.NNX),
        ("from flax import nnx", "nnx.compat.jit", Origin.NNX_LEGACY),
        ("from flax.nnx import compat", "compat.jit", Origin.NNX_LEGACY),
        ("import compat", "compat.jit", Origin.COMPAT),
        ("from compat import jit", "jit", Origin.COMPAT),
    ],
)
def test_every_spelling_is_one_site(imports, spelling, origin):
    (site,) = find_sites(Source(f"{imports}\n{spelling}(f)\n"))
    assert (site.name, site.origin, site.position.line) == ("jit", origin, 2)


@pytest.mark.parametrize(
    "text",
    [
        "from jax import jit\njit(f)",
        "from flax import nnx\ndef f(nnx):\n    return nnx.jit(f)",
        "from .flax import nnx\nnnx.jit(f)",
        "from flax import linen as nnx\nnnx.jit(f)",
        "from flax import nnx\nnnx.State.split(s)\nnnx.relu(x)\n'nnx.jit(f)'  # nnx.jit",
        "from flax import nnx\nnnx.jit = f",
        "from flax.nnx import jit\nf(jit=1).jit",
        "from pandas import compat\ncompat.jit(f)",
    ],
)
def test_lookalikes_are_not_sites(text):
    assert find_sites(Source(text)) == []


def test_forms_and_positions():
    text = """\
from functools import partial
from flax import nnx
@nnx.jit
@partial(
    nnx.vmap, in_axes=0)
def f(é): return é, nnx.jit(nnx.jit(g)), nnx.grad
"""
    assert [
        (s.name, s.form, s.position.line, s.position.offset + 1) for s in find_sites(Source(text))
    ] == [
        ("jit", Form.DECORATOR, 3, 6),
        ("vmap", Form.PARTIAL, 5, 9),
        ("jit", Form.CALL, 6, 25),
        ("jit", Form.CALL, 6, 33),
        ("grad", Form.REFERENCE, 6, 46),
    ]
