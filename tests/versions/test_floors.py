import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from flax import nnx
from packaging.requirements import Requirement
from packaging.version import Version

import compat
from compat_engine.adapters import versions

TOX = Path(__file__).parents[2] / "tox.ini"
YANKED = "0.12.11"


def pretend(monkeypatch, flax_floor="0.10.2", **installed):
    monkeypatch.setitem(versions.FLOORS, "flax", flax_floor)  # which depends on the Python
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
    assert versions.TESTED_JAX.keys() == releases - {YANKED}
    assert YANKED not in dict(tox_pairs())
    assert set(versions.TESTED_JAX.items()) <= set(tox_pairs())
    for pair in tox_pairs():
        for name, version in zip(("flax", "jax"), pair, strict=True):
            assert f"    {name}{version}: {name}=={version}\n" in TOX.read_text()


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_the_tested_extra_pins_a_row_of_the_matrix(python):
    pins = requirements(extra="tested", python_version=python, python_full_version=f"{python}.1")
    pair = tuple(str(pins[name]).removeprefix("==") for name in ("flax", "jax"))
    assert f"    py{python.replace('.', '')}-flax{pair[0]}-jax{pair[1]}" in TOX.read_text() or (
        python == "3.12" and pair in tox_pairs()  # whose own rows are for JAX 0.11
    )


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_every_dependency_has_a_floor_on_every_python(python):
    found = requirements(extra="test", python_version=python, python_full_version=f"{python}.1")
    assert found.keys() == requirements(extra="test").keys()
    assert [name for name, specifier in found.items() if ">=" not in str(specifier)] == []


@pytest.mark.skipif("lowest" not in os.environ.get("TOX_ENV_NAME", ""), reason="for that row")
def test_the_lowest_row_has_the_floors_themselves():
    floors = {
        name: Version(bound.version)
        for name, specifier in requirements(extra="test").items()
        for bound in specifier
        if bound.operator == ">="
    }
    assert {name: Version(importlib.metadata.version(name)) for name in floors} == floors
    assert floors["orbax-checkpoint"] == Version(versions.TESTED_ORBAX[versions.FLOORS["jax"]])


@pytest.fixture
def orbax_calls(monkeypatch):
    """Makes Orbax call a function when it saves or restores."""

    def patch(function):
        async def method(*args, **kwargs):
            function()

        for name in ("serialize", "deserialize"):
            monkeypatch.setattr(f"orbax.checkpoint.type_handlers.ArrayHandler.{name}", method)

    return patch


@pytest.mark.parametrize(
    "call", [lambda: jax.monitoring.gone, lambda: importlib.import_module("jax.experimental.gone")]
)
def test_an_orbax_that_needs_what_jax_lacks_is_named(orbax_calls, tmp_path, call):
    orbax_calls(call)
    with pytest.raises(compat.VersionError, match=r"orbax-checkpoint \S+ does not work .*gone"):
        compat.save(tmp_path / "step", {"w": jax.numpy.ones(2)})
    assert not (tmp_path / "step").exists()


def test_restore_and_the_manager_name_such_an_orbax_too(orbax_calls, tmp_path):
    values = {"w": jax.numpy.ones(2)}
    compat.save(tmp_path / "step", values)
    orbax_calls(lambda: jax.monitoring.gone)
    with pytest.raises(compat.VersionError, match="orbax-checkpoint"):
        compat.restore(tmp_path / "step", values)
    with compat.CheckpointManager(tmp_path / "run") as manager:
        with pytest.raises(compat.VersionError, match="orbax-checkpoint"):
            manager.save(1, values)
        assert manager.all_steps() == []


@pytest.mark.parametrize("call", [lambda: os.gone, lambda: importlib.import_module("jax_gone")])
def test_another_failure_of_orbax_is_not_blamed_on_jax(orbax_calls, tmp_path, call):
    orbax_calls(call)
    with pytest.raises(compat.CheckpointError, match="gone"):
        compat.save(tmp_path / "step", {"w": jax.numpy.ones(2)})


@pytest.mark.parametrize(
    ("jax", "orbax"),
    [("0.4.35", "0.11.5"), ("0.5.0", "0.11.5"), ("0.6.2", "0.11.39"), ("0.12.1", "0.12.13")],
)
def test_the_remedy_for_orbax_keeps_jax(monkeypatch, jax, orbax):
    pretend(monkeypatch, jax=jax)
    with pytest.raises(compat.VersionError) as error, versions.importing_orbax():
        raise AttributeError("gone")
    assert str(error.value).endswith(f"pip install jax=={jax} orbax-checkpoint=={orbax}")


def test_the_remedy_for_orbax_leaves_a_jax_that_is_not_tested(monkeypatch):
    pretend(monkeypatch, jax="0.99.0")
    with pytest.raises(compat.VersionError) as error, versions.importing_orbax():
        raise AttributeError("gone")
    pins = requirements(extra="tested")
    assert f"pip install flax{pins['flax']} jax{pins['jax']} orbax-checkpoint==" in str(error.value)


def test_tox_runs_each_orbax_that_errors_recommend():
    for orbax in list(versions.TESTED_ORBAX.values())[1:]:  # the first is the floor
        assert f": orbax-checkpoint=={orbax}\n" in TOX.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["save", "restore", "CheckpointManager"])
def test_an_orbax_that_cannot_be_imported_is_named(tmp_path, name):
    (tmp_path / "orbax").mkdir()
    (tmp_path / "orbax" / "__init__.py").write_text("import jax; jax.gone")
    command = [sys.executable, "-c", f"import compat; compat.{name}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"VersionError: orbax-checkpoint \S+ does not work with jax", result.stderr)


@pytest.mark.parametrize(("flax", "jax"), [("0.10.7", "0.10.2"), ("0.12.9", "0.4.1")])
def test_the_remedy_keeps_a_supported_flax(monkeypatch, flax, jax):
    pretend(monkeypatch, flax=flax, jax=jax)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(compat.VersionError) as error:
        versions.require_supported_versions()
    assert pins_in(error) in tox_pairs() and pins_in(error)[0] == flax


@pytest.mark.parametrize("flax", ["0.8.4", YANKED, "0.99.0"])
def test_the_remedy_for_another_flax_is_the_tested_pair(monkeypatch, flax):
    pretend(monkeypatch, flax=flax, jax="0.12.2")
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(compat.VersionError) as error:
        versions.require_supported_versions()
    pins = requirements(extra="tested")
    assert [f"=={version}" for version in pins_in(error)] == [pins["flax"], pins["jax"]]


def test_the_remedy_drops_a_flax_that_this_python_cannot_run(monkeypatch):
    pretend(monkeypatch, flax_floor="0.12.3", flax="0.11.2")
    with pytest.raises(compat.VersionError, match=r"requires flax>=0\.12\.3") as error:
        versions.require_supported_versions()
    assert f"=={pins_in(error)[0]}" == requirements(extra="tested")["flax"]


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
    floor = versions.FLOORS["flax"]
    assert f"VersionError: nnx-compat requires flax>={floor} (found 0.8.4)" in result.stderr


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
