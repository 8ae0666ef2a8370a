import pytest

from compat._tools.report import LayerRecord

HEAD = "import compat\nfrom flax import nnx\ndef build(self, rngs):\n"


def migrate(project, body, name="Dropout"):
    project.write(f"{HEAD}    {body}\n")
    layer = LayerRecord(**project.at(f"nnx.^{name}"), class_name=name)
    return project.migrate(project.audit(rng_layers=[layer]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(0.5, rngs=rngs)  # why", "(0.5)  # why"),
        ("(rngs=rngs, rate=0.5)", "(rate=0.5)"),
        ("(rate=0.5, rngs=rngs, deterministic=False)", "(rate=0.5, deterministic=False)"),
        ("(\n        0.5,\n        rngs=rngs,\n    )", "(\n        0.5,\n    )"),
    ],
)
def test_a_dropout_is_given_its_rngs_afterwards(project, old, new):
    result = migrate(project, f"self.drop = nnx.Dropout{old}")
    attach = "self.drop.rngs = compat.data(rngs)"
    assert result.text == f"{HEAD}    self.drop = nnx.Dropout{new}\n    {attach}\n"
    assert result.notes == []


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs))", "Dropout"),
        ("drop = nnx.Dropout(rngs=nnx.Rngs(next(rngs)), rate=next(rngs))", "Dropout"),
        ("drop = nnx.Dropout(0.5, rngs=drop.rngs)", "Dropout"),
        ("drop = partial(nnx.Dropout, rngs=rngs)(0.5)", "Dropout"),
        ("drop = nnx.Dropout(0.5, rngs=rngs); drop(1)", "Dropout"),
        ("if rngs: drop = nnx.Dropout(0.5, rngs=rngs)", "Dropout"),
        ("drop = nnx.Dropout(0.5,  # why\n        rngs=rngs)", "Dropout"),
        ("cell = nnx.LSTMCell(1, 1, rngs=rngs)", "LSTMCell"),
    ],
)
def test_any_other_layer_or_form_is_reported(project, body, name):
    result = migrate(project, body, name)
    assert (result.status, result.notes) == (0, ["a.py:4: NC207"])


def test_without_an_audit_it_is_left_alone(project):
    assert project.rewrite(f"{HEAD}    drop = nnx.Dropout(0.5, rngs=rngs)\n").status == 0


def test_the_last_argument_may_be_any_expression(project):
    text = migrate(project, "d = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))").text
    assert text.endswith("d = nnx.Dropout(0.5)\n    d.rngs = compat.data(nnx.Rngs(seed))\n")


@pytest.mark.parametrize(("is_old", "notes"), [(True, ["a.py:4: NC207"]), (False, [])])
def test_a_reseed_from_the_old_flax_is_reported(project, is_old, notes):
    project.write(f"{HEAD}    nnx.reseed(self, dropout=1), nnx.Param\n")
    result = project.migrate(project.audit(copies=is_old), "--ignore=NC303")
    assert result.notes == notes
