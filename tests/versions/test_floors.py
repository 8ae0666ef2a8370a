import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from flax import nnx
from packaging.requirements import Requirement

import compat
from compat_engine.adapters import versions

TOX = Path(__file__).parents[2] / "tox.ini"


def pretend(monkeypatch, **installed):
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: installed.get(name) or real(name)
    )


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
    with pytest.raises(compat.VersionError, match=f"flax 0.10.7 does not work with jax {jax}"):
        versions.require_supported_versions()


def requirements(**environment):
    found = map(Requirement, importlib.metadata.requires("nnx-compat"))
    return {r.name: r.specifier for r in found if not r.marker or r.marker.evaluate(environment)}


def tox_pairs():
    return re.findall(r"^    py3\d+-flax([\d.]+)-jax([\d.]+)", TOX.read_text(), re.MULTILINE)


def pins_in(error):
    return re.search(r"pip install flax==(\S+) jax==(\S+)$", str(error.value)).groups()


def test_the_floors_are_those_of_the_distribution():
    required = requirements(extra="")
    for name, floor in versions.FLOORS.items():
        assert f">={floor}" in map(str, required[name])
    assert "0.12.2" not in required["jax"]


def test_tox_runs_every_release_with_the_jax_that_errors_recommend():
    counts = {10: range(2, 8), 11: range(3), 12: range(13)}
    releases = {f"0.{minor}.{patch}" for minor, patches in counts.items() for patch in patches}
    assert versions.TESTED_JAX.keys() == releases
    assert set(versions.TESTED_JAX.items()) <= set(tox_pairs())
    for pair in tox_pairs():
        for name, version in zip(("flax", "jax"), pair, strict=True):
            assert f"    {name}{version}: {name}=={version}\n" in TOX.read_text()


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_tested_extra_pins_a_row_of_the_matrix(python):
    pins = requirements(extra="tested", python_version=python, python_full_version=f"{python}.1")
    pair = tuple(str(pins[name]).removeprefix("==") for name in ("flax", "jax"))
    assert pair in tox_pairs()


@pytest.mark.parametrize(("flax", "jax"), [("0.10.7", "0.10.2"), ("0.12.9", "0.4.1")])
def test_the_remedy_keeps_a_supported_flax(monkeypatch, flax, jax):
    pretend(monkeypatch, flax=flax, jax=jax)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(compat.VersionError) as error:
        versions.require_supported_versions()
    assert pins_in(error) in tox_pairs() and pins_in(error)[0] == flax


@pytest.mark.parametrize("flax", ["0.8.4", "0.99.0"])
def test_the_remedy_for_another_flax_is_the_tested_pair(monkeypatch, flax):
    pretend(monkeypatch, flax=flax, jax="0.12.2")
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(compat.VersionError) as error:
        versions.require_supported_versions()
    pins = requirements(extra="tested")
    assert [f"=={version}" for version in pins_in(error)] == [pins["flax"], pins["jax"]]


def test_the_version_is_that_of_the_distribution():
    assert compat.__version__ == importlib.metadata.version("nnx-compat")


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


def test_a_pair_that_imports_but_cannot_make_a_variable_is_named(monkeypatch):
    pretend(monkeypatch, flax="0.10.2", jax="0.12.1")
    monkeypatch.setattr(nnx.tracers.TraceState, "__init__", lambda self: sys.gone)
    with pytest.raises(compat.VersionError) as error:
        versions.require_supported_versions()
    assert pins_in(error) == ("0.10.2", "0.4.35")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "audit"])
def test_the_commands_explain_a_flax_that_fails_to_import(tmp_path, command):
    (tmp_path / "flax.py").write_text("from os import gone")
    (tmp_path / "train.py").write_text("from flax import nnx")
    arguments = [sys.executable, "-m", "compat", command, "train.py"]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "python -m pip install flax==" in result.stderr
