"""examples/legacy is recorded and audited on Flax 0.10, migrated, and then runs on this Flax."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from legacy import legacy_python
from support import using

import compat
from compat._tools.cli.main import main
from compat._tools.findings.codes import Code
from compat._tools.findings.report import Report, read_report

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:__main__|model|train|flax"),
]

# For each site, by its function or else its transform: the verdict, its code, and who runs it.
VERDICTS = {
    "train_step": ("tree", None, "training"),
    "loss_of": ("tree", "NC140", "training"),
    "count_tokens": ("tree", "NC160", "training"),
    "smooth": ("tree", None, "smoothing"),
    "brightness": ("tree", "NC170", "rescaling"),
    "tied_loss": ("shared", "NC101", "tying"),
    "noisy_features": ("shared", "NC102", "dropout"),
    "agreement": ("shared", "NC103", "self_distillation"),
    "adapted_features": ("shared", "NC104", "adaptation"),
    "shrink": ("legacy", "NC110", "shrinking"),
    "record_features": ("legacy", "NC120", "probing"),
    "eval_step": ("legacy", "NC121", "evaluation"),
    "start_decoding": ("legacy", "NC122", "decoding"),
    "reset_embedding": ("legacy", "NC123", "resetting"),
    "draw": ("legacy", "NC130", "sampling"),
    "split_rngs": ("legacy", "NC150", "sampling"),
    "clip_gradient": ("legacy", "NC141", "clipping"),
}
NARROWER = {
    "shared": ("graph=True, graph_updates=False", "graph=False"),
    "legacy": ("graph=True, graph_updates=True", "graph=True, graph_updates=False"),
}


class Migration(NamedTuple):
    folder: Path
    numbers: dict[str, list[float]]
    """What the original printed under Flax's own transforms."""
    audited_numbers: dict[str, list[float]]
    report: Report


@pytest.fixture(scope="module")
def migration(tmp_path_factory):
    python, folder = legacy_python(), tmp_path_factory.mktemp("migration") / "legacy"
    shutil.copytree(Path(__file__).parents[2] / "examples/legacy", folder)

    def numbers(*options):
        command = [python, *options, "train.py"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        rows = map(str.split, done.stdout.partition("\n\n")[0].splitlines())
        return {name: list(map(float, values)) for name, *values in rows}

    original, audited = numbers(), numbers("-m", "compat", "audit", "--output=audit.json")
    assert numbers("-m", "compat", "record", "--output=before.rec") == original
    assert main(["migrate", str(folder), f"--audit={folder / 'audit.json'}"]) == 1
    return Migration(folder, original, audited, read_report(folder / "audit.json"))


@pytest.fixture
def load(migration, monkeypatch):
    """Gives the globals of the migrated train.py, or of an edit of it."""
    monkeypatch.syspath_prepend(migration.folder)
    setting = jax.config.jax_threefry_partitionable

    def load(edit=lambda text: text):
        program = {"__name__": "train"}
        exec(edit((migration.folder / "train.py").read_text()), program)
        return program

    yield load
    jax.config.update("jax_threefry_partitionable", setting)
    sys.modules.pop("model", None)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_python_fails_only_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setenv("COMPAT_TEST_LEGACY_PYTHON", str(tmp_path / "python"))
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="not exist") as caught:
        legacy_python()
    assert caught.type is outcome.Exception


def assert_same(got, want):
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_the_audit_changes_no_result_and_gives_the_right_verdicts(migration):
    assert_same(migration.audited_numbers, migration.numbers)
    report = migration.report
    assert {
        site.function or site.transform: (site.needs, [finding.code for finding in site.findings])
        for site in report.sites
    } == {name: (needs, [code] if code else []) for name, (needs, code, _) in VERDICTS.items()}
    shown = {code for _, code, _ in VERDICTS.values()}
    assert shown >= {code.id for code in Code if code.id.startswith("NC1")}
    assert [site.name for site in report.not_exercised] == ["eval_shape"]
    assert [container.attribute for container in report.containers] == ["blocks", "heads"]


def test_a_second_migration_has_nothing_to_do(migration):
    folder = migration.folder
    assert main(["migrate", str(folder), f"--audit={folder / 'audit.json'}"]) == 0


@pytest.mark.parametrize("context", ["legacy", "tree"])
def test_the_migrated_program_gives_the_same_numbers(migration, load, context):
    with using(context):
        program = load()
        numbers = {run.__name__: list(map(float, run())) for run in program["EXPERIMENTS"]}
        assert program["export"]() == (11, 8)
    assert_same(numbers, migration.numbers)
    pins = (migration.folder / "train.py").read_text().count("graph=True")
    assert pins == sum(needs != "tree" for needs, _, _ in VERDICTS.values()) + 1  # and `export`


@pytest.mark.parametrize("name", [name for name, row in VERDICTS.items() if row[0] != "tree"])
def test_a_pinned_site_fails_in_the_next_narrower_mode(migration, load, name):
    needs, _, experiment = VERDICTS[name]
    site = next(s for s in migration.report.sites if (s.function or s.transform) == name)

    def narrow(text):
        lines = text.splitlines()
        line = site.line - 1 + lines.count("import compat")
        assert NARROWER[needs][0] in lines[line]
        lines[line] = lines[line].replace(*NARROWER[needs])
        return "\n".join(lines)

    with using("tree"), pytest.raises(compat.CompatError):
        load(narrow)[experiment]()


def test_the_migrated_program_verifies(migration, load, shell):
    shutil.copytree(migration.folder, ".", dirs_exist_ok=True)
    result = shell.compat("verify", "--against=before.rec", "--mode=tree", "train.py")
    assert result.status == 0, result.out
    assert "Compared 26 of 26 recorded calls" in result.out
