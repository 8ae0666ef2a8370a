"""A rewrite of one file must not break the files that import it."""

from pathlib import Path

import pytest

from compat._tools.findings.report import LayerRecord, OptimizerRecord, Site

MODULE = "from flax import nnx\nstep = nnx.jit(f)\n"


@pytest.mark.parametrize(
    ("other", "is_kept"),
    [
        ("from pkg.a import step, nnx as x", True),
        ("from .a import (\n  step,\n  nnx,\n)", True),
        ("from a import *", True),
        ("import pkg.a\npkg.a.nnx.Linear", True),
        ("from a import step\nfrom data import nnx", False),
    ],
)
def test_an_import_that_another_file_takes_is_kept(project, other, is_kept):
    project.write(other, "b.py")
    assert ("from flax import nnx" in project.rewrite(MODULE).text) == is_kept


def test_a_new_import_does_not_hide_the_projects_own_compat(project):
    project.write("", "pkg/compat.py")
    project.write(MODULE, "pkg/__init__.py")
    project.write("from pkg import compat\nfrom a import *\n", "b.py")
    assert "nnx_compat.jit(f)" in project.rewrite(MODULE).text
    assert "nnx_compat.jit(f)" in Path("pkg/__init__.py").read_text()


def test_what_ran_under_a_name_from_another_file_is_reported(project):
    project.write("from b import nnx\nnnx.jit(f)\nnnx.Optimizer(m, tx)\nnnx.Dropout(1, rngs=r)\n")
    audit = project.audit(
        sites=[Site(file="a.py", line=2, transform="jit", needs="tree")],
        optimizers=[OptimizerRecord(file="a.py", line=3)],
        rng_layers=[LayerRecord(file="a.py", line=4, class_name="Dropout")],
    )
    assert project.migrate(audit).notes == ["a.py:2: NC301", "a.py:3: NC201", "a.py:4: NC207"]
