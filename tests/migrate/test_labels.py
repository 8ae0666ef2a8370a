"""`f"{x = }"` prints what it printed before, whatever is rewritten inside."""

import re
import sys
from types import SimpleNamespace

import pytest

ANYWHERE = [
    'f"{x.sharding = }"',
    'f"{x.sharding=}{x.sharding}"',
    'f"{ x.sharding =!s:>9} {x.sharding=:>9}"',
    'f"{(x.sharding) = }"',
    'f"{x.sharding, 1 = }"',
    'f"{x.sharding == 1} {x.sharding == 1 = }"',
    "f\"é { {'k': x}['k'].sharding = }\"",
    "f'''{x.sharding\n = }'''",
    "f'{x.sharding=}' 'and' rf\"\\d{f'{x.sharding=}'=}\"",
]
FROM_3_12 = ['f"{ {"k": x}["k"].sharding = }"', 'f"{x.sharding\n = }"']


@pytest.mark.parametrize("string", ANYWHERE + FROM_3_12 * (sys.version_info >= (3, 12)))
def test_a_label_keeps_its_text(project, string):
    old = f"from flax import nnx\nlambda: nnx.with_partitioning(f, None)\nprinted = {string}\n"
    new = project.rewrite(old, "--from-flax=0.10.7").text.partition("printed = ")[2]
    x = SimpleNamespace(sharding="model")
    shim = SimpleNamespace(old_sharding=lambda variable: "model")
    assert eval(new, {"x": None, "compat": shim}) == eval(string, {"x": x})


@pytest.mark.parametrize("string", ANYWHERE)
def test_a_label_needs_no_newer_syntax_than_it_had(project, string):
    old = f"from flax import nnx\nlambda: nnx.with_partitioning(f, None)\n{string}\n"
    assert not re.search(r"""\{['"](x\.|f')""", project.rewrite(old, "--from-flax=0.10.7").text)


def test_a_plain_label_becomes_plain_text(project):
    text = project.rewrite('from flax import nnx\nf"{nnx.clone(m) = }"\n').text
    assert text == 'import compat\nf"nnx.clone(m) = {compat.clone(m)!r}"\n'


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs t-strings")
def test_so_does_that_of_a_template(project):
    text = project.rewrite('from flax import nnx\nt"{nnx.clone(m)=}"\n').text
    assert text == 'import compat\nt"nnx.clone(m)={compat.clone(m)!r}"\n'
