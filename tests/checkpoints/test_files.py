import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax import nnx
from support import Box, Gain, contents, get, refused

import compat


def model(w):
    return Box(small=Gain(jnp.full(2, w)), large=Gain(jnp.arange(4096.0) ** 0.5 + w))


def restored(path):
    target = model(0.0)
    compat.restore(path, target)
    (w,) = set(get(target.small.w).tolist())
    assert contents(target) == contents(model(w))
    return w


@pytest.fixture
def saved(tmp_path):
    compat.save(tmp_path / "a", model(1.0))
    return tmp_path / "a"


def test_a_checkpoint_is_replaced_only_if_asked(saved):
    with pytest.raises(compat.CheckpointError, match="pass `overwrite=True`"):
        compat.save(saved, model(2.0))
    assert restored(saved) == 1
    compat.save(saved, model(2.0), overwrite=True)
    assert restored(saved) == 2
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["", "notes.txt"])
def test_anything_else_is_never_replaced(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(compat.CheckpointError, match="never replaced"):
        compat.save(tmp_path / name, model(1.0), overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("path", ["new/and/nested", "empty", "link"])
def test_paths_that_can_be_written(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    os.symlink("empty", "link")
    compat.save(path, model(1.0))
    assert restored(path) == 1 and os.path.islink("link")


class Stop(BaseException):
    pass


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_stop_between_the_renames_loses_nothing(saved, monkeypatch, renames):
    cls = type(epath.Path(saved))
    rename, done = cls.rename, []

    def stopping(path, to):
        if "orbax" not in path.name:
            if len(done) == renames:
                raise Stop
            done.append(to)
        rename(path, to)
        if len(done) == 2:
            raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(cls, "rename", stopping)
        compat.save(saved, model(2.0), overwrite=True)
    assert restored(saved) == (2 if renames == 2 else 1)
    saved.mkdir(exist_ok=True)  # as a program does when it starts
    assert restored(saved) == (2 if renames == 2 else 1)
    with pytest.raises(compat.CheckpointError, match="exists"):
        compat.save(saved, model(3.0))
    compat.save(saved, model(3.0), overwrite=True)
    assert restored(saved) == 3 and list(saved.parent.iterdir()) == [saved]


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys, threading
import compat, numpy as np

def kill_at_the_first_data(folder=pathlib.Path(sys.argv[1]).parent):
    while not any(folder.glob("*tmp*/**/d/*")):
        pass
    os.kill(os.getpid(), signal.SIGKILL)

tree = {str(i): np.random.random(2**20) for i in range(16)}
threading.Thread(target=kill_at_the_first_data, daemon=True).start()
compat.save(sys.argv[1], tree, overwrite=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a", "b"])
def test_a_kill_in_mid_write_leaves_the_earlier_checkpoint(saved, name):
    path = saved.with_name(name)
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path]).returncode == -9
    assert restored(saved) == 1 and not saved.with_name("b").exists()
    (unfinished,) = saved.parent.glob("*tmp*")
    with pytest.raises(compat.CheckpointError, match="incomplete"):
        restored(unfinished)
    compat.save(path, model(2.0), overwrite=True)
    assert restored(path) == 2 and not any(saved.parent.glob("*tmp*"))


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 20)])
def test_a_lost_or_truncated_file_is_harmless_or_an_error(saved, damage):
    errors = 0
    for file in (path for path in saved.rglob("*") if path.is_file()):
        copy = shutil.copytree(saved, saved.with_name("copy"), dirs_exist_ok=True)
        damage(copy / file.relative_to(saved))
        target = model(0.0)
        try:
            compat.restore(copy, target)
        except compat.CheckpointError as error:
            assert "incomplete" in str(error) and str(copy) in str(error)
            assert contents(target) == contents(model(0.0))
            errors += 1
        else:
            assert contents(target) == contents(model(1.0))
    assert errors >= 4


def test_foreign_paths_are_named(tmp_path):
    target = model(0.0)
    (tmp_path / "a.pickle").write_bytes(pickle.dumps({"small": {"w": 1.0}}))
    for name, message in {
        "absent": "nothing has that path",
        "a.pickle": "is a file.*`compat.unpickle_state`",
        "": "not an Orbax checkpoint",
    }.items():
        with refused(target, error=compat.CheckpointError, match=message):
            compat.restore(tmp_path / name, target)


def test_the_folder_of_a_manager_lists_its_steps(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            items = {"state": ocp.args.StandardSave(nnx.state(model(float(step))))}
            manager.save(step, args=ocp.args.Composite(**items))
    with pytest.raises(compat.CheckpointError, match="in it: 9, 10"):
        restored(tmp_path)
    with pytest.raises(compat.CheckpointError, match="in it: state"):
        restored(tmp_path / "9")
    assert restored(tmp_path / "9/state") == 9


def test_a_later_layout_is_refused(saved):
    metadata = json.loads((saved / "_METADATA").read_text())
    assert metadata["custom_metadata"]["nnx_compat_layout"] == 1
    metadata["custom_metadata"]["nnx_compat_layout"] = 2
    (saved / "_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(compat.CheckpointError, match="A later nnx-compat"):
        restored(saved)


def test_a_pickle_of_this_flax_loads_too():
    try:
        pickle.dumps(jax.random.key(0))
    except TypeError:
        pytest.skip("this JAX cannot pickle a key")
    state = nnx.state(Box(w=nnx.Param(jnp.ones(2), note="kept"), rngs=nnx.Rngs(3)))
    loaded = compat.unpickle_state(io.BytesIO(pickle.dumps({"z": state, "a": (1, [state])})))
    assert list(loaded) == ["z", "a"] and loaded["z"]["w"].note == "kept"
    target = Box(w=nnx.Param(jnp.zeros(2)), rngs=nnx.Rngs(0))
    nnx.update(target, loaded["a"][1][0])
    assert get(target.w).tolist() == [1, 1] and target.rngs() == nnx.Rngs(3)()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "Ran out of input"), (b"text", "Cannot unpickle"), (pickle.dumps(Box()), "holds a Box")],
)
def test_a_bad_pickle_is_named(content, message):
    with pytest.raises(compat.CheckpointError, match=message):
        compat.unpickle_state(io.BytesIO(content))


def test_a_state_inside_any_object_is_unpickled():
    pickled = pickle.dumps(types.SimpleNamespace(state=nnx.state(model(3.0))))
    assert restored(compat.unpickle_state(io.BytesIO(pickled)).state) == 3


@pytest.mark.parametrize("path", ["file/below", "ftp://host/a", None])
def test_a_path_that_cannot_be_written_is_named(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(compat.CompatError):
        compat.save(path, model(1.0))
    assert os.listdir() == ["file"]
