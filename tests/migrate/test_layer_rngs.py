import re
from pathlib import Path

import pytest

from compat._tools.findings.report import LayerRecord

HEAD = "import compat, functools\nfrom flax import nnx\ndef build(self, rngs):\n"
NOTE = ["a.py:4: NC207"]

# What stands between « and » is wrapped in the shim.
MAKERS = [
    "self.drop = «nnx.Dropout»(0.5, rngs=rngs)  # why",
    "return nnx.Sequential(«nnx.Dropout»(rngs=rngs, rate=0.5), nnx.Dropout(0.5))",
    "«nnx.Dropout»(0.5,  # why\n        **options)",
    "«nnx.Dropout»(0.5, (), False, 'dropout', rngs)",
    "«nnx.MultiHeadAttention»(2, 4, dropout_rate=rate, rngs=rngs)",
    "«nnx.RNN»(«nnx.nn.recurrent.GRUCell»(1, 1, rngs=rngs))",
    "from flax.nnx import Bidirectional as Both; import compat; «Both»(a, b)",
    "drop = functools.partial(«nnx.Dropout», rngs=rngs)(0.5)",
    "class Cell(«nnx.LSTMCell»): f = lambda self: «nnx.LSTMCell».__init__(self)",
]


def write(project, body):
    """Returns the text that is expected after the rewrite."""
    project.write(f"{HEAD}    {re.sub('[«»]', '', body)}\n")
    return f"{HEAD}    {body}\n".replace("«", "compat.with_old_rngs(").replace("»", ")")


def migrate(project, *names):
    """With an audit on the old Flax, which saw these layers made on line 4."""
    layers = [LayerRecord(file="a.py", line=4, class_name=name) for name in names]
    return project.migrate(project.audit(copies=True, rng_layers=layers))


@pytest.mark.parametrize("body", MAKERS)
def test_a_layer_for_the_old_flax_is_wrapped_even_if_it_was_not_made(project, body):
    expected = write(project, body)
    result = migrate(project)
    assert (result.text, result.notes) == (expected, [])
    assert project.migrate().notes == []


@pytest.mark.parametrize("body", MAKERS)
def test_without_an_audit_it_is_reported(project, body):
    write(project, body)
    result = project.migrate()
    assert (result.status, set(result.notes)) == (0, set(NOTE))


@pytest.mark.parametrize("body", MAKERS)
def test_code_for_a_later_flax_is_left_alone(project, body):
    write(project, body)
    result = project.migrate(project.audit(copies=False))
    assert (result.status, result.notes) == (0, [])


@pytest.mark.parametrize(
    "body",
    [
        "«nnx.GRUCell»(1, 1, rngs=rngs)",
        "make = functools.partial(«nnx.GRUCell», rngs=rngs); make(1, 1)",
        "cls = nnx.GRUCell; «cls»(1, 1, rngs=rngs)",
        "cells = {'gru': nnx.GRUCell}; «nnx.RNN»(«cells[kind]»(len(x), 1, rngs=rngs))",
        "«getattr(nnx, name)»(1, 1, rngs=rngs)",
        "«first»(«self.make»(1, 1), rngs=rngs)",
    ],
)
def test_the_audit_follows_a_class_to_where_it_is_called(project, body):
    expected = write(project, body)
    result = migrate(project, "GRUCell")
    assert (result.text, result.notes) == (expected, [])


@pytest.mark.parametrize(
    "body",
    [
        "nnx.Dropout(0.5), nnx.Linear(1, 1, rngs=rngs)",
        "nnx.MultiHeadAttention(2, 4, rngs=rngs), nnx.MultiHeadAttention(2, 4, dropout_rate=0.0)",
        "isinstance(self, nnx.Dropout), isinstance(self, (nnx.RNN, nnx.Linear))",
        "self.set_attributes(nnx.Dropout, deterministic=rngs is nnx.RNN)",
        "drop: nnx.Dropout | None = None; cells: list[nnx.GRUCell] = []; rnn: nnx.RNN",
        "nnx.Dropout(0.5, rngs=rngs)  # compat: ignore",
    ],
)
def test_what_keeps_no_rngs_is_left_alone(project, body):
    write(project, body)
    result = migrate(project)
    assert (result.status, result.notes) == (0, [])


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("return Net(cell=nnx.GRUCell)", []),
        ("return type(self) is nnx.Dropout", []),
        ("return type(self) in (nnx.Dropout, nnx.Linear)", []),
        ("library.Block(rngs=rngs)", ["Dropout in library"]),
        ("list(map(cls, rates))", ["RNN"]),
    ],
)
def test_where_the_numbers_cannot_be_kept_it_is_reported(project, body, names):
    write(project, body)
    result = migrate(project, *names)
    assert (result.status, result.notes) == (0, NOTE)


def test_a_dataclass_that_extends_dropout_is_reported(project):
    project.write("from flax import nnx\n\n@dataclass\nclass Drop(nnx.Dropout):\n    scale: int\n")
    result = migrate(project)
    assert (result.status, result.notes) == (0, NOTE)


@pytest.mark.parametrize(("is_old", "notes"), [(True, NOTE), (False, [])])
def test_a_reseed_from_the_old_flax_is_reported(project, is_old, notes):
    project.write(f"{HEAD}    nnx.reseed(self, dropout=1), nnx.Param\n")
    result = project.migrate(project.audit(copies=is_old), "--ignore=NC303")
    assert result.notes == notes


@pytest.mark.parametrize(("release", "is_wrapped"), [("0.10.7", True), ("0.12.0", False)])
def test_naming_the_flax_stands_in_for_an_audit(project, release, is_wrapped):
    project.write("from flax import nnx\nlayer = nnx.Dropout(0.5, rngs=rngs)\n")
    result = project.run(".", f"--from-flax={release}")
    assert ("with_old_rngs(nnx.Dropout)(0.5" in Path("a.py").read_text()) == is_wrapped
    assert result.notes == []
