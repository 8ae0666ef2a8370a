"""What users stored with a release opens in every later one. Never write these samples again."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import flax
import pytest
from formats.samples import (
    Phase,
    shim_step,
    step,
    stored_generators,
    stored_objects,
    stored_plain_values,
    stored_run,
    stored_shims,
)
from support import contents, get

import compat
from compat._tools.findings.report import read_report, to_json

HERE = Path(__file__).parent


def numbers(node):
    return [(path, contents(get(leaf))) for path, leaf in compat.flatten(node)[1]]


def load(prefix=""):
    sample = HERE / f"{prefix}flax-{flax.__version__}.pickle"
    if not sample.exists():
        pytest.skip("a pickle has the layout of the Flax that wrote it")
    return pickle.loads(sample.read_bytes())


def test_pickled_shims_resume():
    loaded, fresh = load("shims-"), stored_shims()
    assert list(map(type, loaded)) == list(map(type, fresh))
    assert contents(compat.jit(shim_step)(*loaded)) == contents(shim_step(*fresh))
    assert numbers(loaded) == numbers(fresh)


def test_pickled_containers_and_optimizer_resume():
    loaded, fresh = load(), stored_objects()
    for model, optimizer, _, _ in (loaded, fresh):
        compat.jit(step)(model, optimizer)
    assert numbers(loaded) == numbers(fresh)
    model, _, named, numbered = loaded
    assert (list(named), list(numbered), numbered[0]) == (["z", "a"], [1, 0], "text")
    assert named["a"] is model[0]


def check_run(got, step):
    want = stored_run(5)
    assert numbers(got["run"].model) == numbers(want["run"].model) and got["run"].step == step
    assert (got["epoch"], got["best"]) == (want["epoch"], want["best"])


@pytest.mark.parametrize("name", ["a", ".a.compat-old"], ids=["whole", "killed while replacing"])
def test_a_checkpoint_of_layout_1_opens_and_tells_what_it_never_held(tmp_path, name):
    shutil.unpack_archive(HERE / "checkpoint-1.zip", tmp_path / name)
    with pytest.warns(UserWarning, match="keep their values:\n  run/step$"):
        compat.restore(tmp_path / "a", target := stored_run(0))
    check_run(target, step=0)


def test_a_checkpoint_of_layout_2_opens_whole(tmp_path):
    shutil.unpack_archive(HERE / "checkpoint-2.zip", tmp_path)
    compat.restore(
        tmp_path, target := stored_run(0) | {"plain": [], "generators": [], "phase": Phase.WARM}
    )
    check_run(target, step=5)
    assert target["phase"] is Phase.COLD
    assert repr(target["plain"]) == repr(stored_plain_values())
    assert [g.random() for g in target["generators"]] == [g.random() for g in stored_generators()]


def test_an_audit_of_version_1_is_read_whole():
    stored = json.loads((HERE / "audit-1.json").read_text())
    report = dataclasses.replace(read_report(HERE / "audit-1.json"), root=stored["root"])

    def as_stored(now, then):
        """A later release may have added keys."""
        if isinstance(then, dict):
            return {key: as_stored(now[key], value) for key, value in then.items()}
        if isinstance(then, list):
            return [as_stored(*pair) for pair in zip(now, then, strict=True)]
        return now

    assert as_stored(json.loads(to_json(report)), stored) == stored


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_a_recording_still_verifies_bit_for_bit(version):
    against = f"--against=recording-{version}.rec"
    command = [sys.executable, "-m", "compat", "verify", against, "recorded.py"]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "2 of 2 recorded calls and 1 module: 13 arrays, 13 of them bit for bit" in done.stdout
