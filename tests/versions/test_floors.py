import importlib.metadata
import os
import re
import subprocess
import sys

import pytest

import compat
from tree_mode import versions


def pretend(monkeypatch, **installed):
    monkeypatch.setattr(importlib.metadata, "version", installed.__getitem__)


@pytest.mark.parametrize(
    ("flax", "jax", "message"),
    [
        ("0.8.4", "0.6.2", "requires flax>=0.10.2 (found 0.8.4)."),
        ("0.10.2", "0.4.9", "requires jax>=0.4.35 (found 0.4.9)."),
        ("0.9.0", "0.4.29", "jax>=0.4.35 (found 0.4.29) and flax>=0.10.2 (found 0.9.0)"),
    ],
)
def test_an_old_release_is_named_with_its_floor(monkeypatch, flax, jax, message):
    pretend(monkeypatch, flax=flax, jax=jax)
    with pytest.raises(compat.VersionError, match=re.escape(message)):
        versions.require_supported_versions()


@pytest.mark.parametrize("jax", ["0.4.35", "0.10.0", "0.12.2.dev20260101", "1.0"])
def test_a_pair_that_cannot_be_imported_is_named(monkeypatch, jax):
    pretend(monkeypatch, flax="0.10.7", jax=jax)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(compat.VersionError, match=f"flax 0.10.7 cannot be imported with jax {jax}"):
        versions.require_supported_versions()


def test_the_floors_are_those_of_the_distribution():
    required = importlib.metadata.requires("nnx-compat")
    assert {f"{name}>={floor}" for name, floor in versions.FLOORS.items()} <= set(required)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jit", "split", "Optimizer", "List", "Carry"])
def test_the_floor_is_checked_before_flax_is_imported(tmp_path, name):
    (tmp_path / "flax.py").write_text("raise RuntimeError('an old Flax fails oddly')")
    (tmp_path / "flax-0.8.4.dist-info").mkdir()
    (tmp_path / "flax-0.8.4.dist-info" / "METADATA").write_text("Name: flax\nVersion: 0.8.4\n")
    result = subprocess.run(
        [sys.executable, "-c", f"import compat; compat.{name}"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert "VersionError: nnx-compat requires flax>=0.10.2 (found 0.8.4)" in result.stderr
