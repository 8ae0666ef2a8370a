import errno
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import portalocker
import pytest
import tensorstore
from etils import epath
from flax import nnx
from support import Box, Gain, contents, get, refused

import compat
from compat._checkpoints.formats import checksums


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


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_folder_is_never_replaced(tmp_path, monkeypatch, has_checkpoint):
    (folder := tmp_path / "private").mkdir(mode=0o700)
    before = folder.stat()
    monkeypatch.chdir(folder)
    if has_checkpoint:
        compat.save(".", model(1.0))
        (folder / "_sharding_plan.txt").write_text("mine")
    compat.save(".", model(2.0), overwrite=has_checkpoint)
    assert os.path.samestat(before, os.stat(".")) and folder.stat().st_mode == before.st_mode
    assert restored(".") == 2 and (folder / "_sharding_plan.txt").exists() == has_checkpoint
    with ocp.StandardCheckpointer() as checkpointer:
        assert checkpointer.restore(folder)["small"]["w"]["value"].tolist() == [2, 2]


def test_an_overwrite_leaves_nothing_of_the_old_checkpoint(saved):
    def size():
        return sum(file.stat().st_size for file in saved.rglob("*") if file.is_file())

    before = size()
    compat.save(saved, {"large": np.random.default_rng(0).random(2**16)}, overwrite=True)
    compat.save(saved, model(1.0), overwrite=True)
    assert size() < 2 * before


@pytest.mark.parametrize("name", ["a*b", "a?", "a b#c%20", "é{x}", "a[", "a]", "a:b"])
def test_odd_names_work(tmp_path, name):
    compat.save(tmp_path / name / name, model(1.0))
    assert restored(tmp_path / name / name) == 1


@pytest.mark.parametrize("name", ["sweep[lr=0.1]", "back\\slash", "a.__lock"])
def test_a_path_that_orbax_cannot_write_to_is_refused(saved, name):
    moved = saved.rename(saved.with_name(name))
    for path in (moved, moved / "inner"):
        with pytest.raises(compat.CheckpointError, match="Orbax cannot"):
            compat.save(path, model(2.0), overwrite=True)
        with pytest.raises(compat.CheckpointError, match="Orbax cannot"):
            compat.CheckpointManager(path)
    assert restored(moved.rename(saved)) == 1


def test_arrays_that_orbax_loses_are_noticed_before_the_commit(saved, monkeypatch):
    monkeypatch.setattr(ocp.BasePyTreeCheckpointHandler, "finalize", lambda *args: None)
    for path in (saved, saved.with_name("b")):
        with pytest.raises(compat.CheckpointError, match="could not store"):
            compat.save(path, model(2.0), overwrite=True)
    assert restored(saved) == 1 and list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("is_new", [False, True])
def test_a_kill_at_any_step_of_the_replacing_loses_nothing(saved, monkeypatch, is_new):
    """Each copy of the folder is what a kill at that moment would leave."""
    copies, path = [], saved.with_name("b") if is_new else saved

    def copying(function):
        def call(*args, **kwargs):
            if "orbax-checkpoint-tmp" not in str(args[0]):
                copies.append(saved.parent.with_name(f"{saved.parent.name}-{len(copies)}"))
                shutil.copytree(saved.parent, copies[-1])
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        compat.save(path, model(2.0), overwrite=True)
    assert len(copies) > 5
    for copy in (folder / path.name for folder in copies):
        assert not copy.exists() if is_new else restored(copy) in (1, 2)
    for copy in (folder / path.name for folder in copies[::4]):
        compat.save(copy, model(3.0), overwrite=not is_new)
        assert restored(copy) == 3 and not any(copy.parent.rglob("*compat-tmp*"))


@pytest.mark.parametrize("name", ["a", "b"])
def test_during_a_save_another_is_refused_and_the_old_one_can_be_read(saved, monkeypatch, name):
    finalize, seen = ocp.BasePyTreeCheckpointHandler.finalize, []

    def meanwhile(*args):
        with pytest.raises(compat.CheckpointError, match="Another job or thread is saving"):
            compat.save(saved.with_name(name), model(3.0), overwrite=True)
        seen.append(restored(saved))
        finalize(*args)

    monkeypatch.setattr(ocp.BasePyTreeCheckpointHandler, "finalize", meanwhile)
    compat.save(saved.with_name(name), model(2.0), overwrite=True)
    assert seen == [1] and restored(saved.with_name(name)) == 2


@pytest.mark.parametrize("has_lock", [True, False])
def test_a_restore_that_an_overwrite_overtakes_gives_one_whole_checkpoint(saved, has_lock):
    if not has_lock:  # as in a checkpoint of layout 1
        (saved / ".compat-readers.lock").unlink()
    with ThreadPoolExecutor(1) as pool:
        saves = []

        def overwrite_once(path):
            if not saves:
                saves.append(pool.submit(compat.save, saved, model(2.0), overwrite=True))
                wait(saves, timeout=1 if has_lock else None)
            return path

        target = model(0.0)
        compat.restore(saved, target, rename=overwrite_once)
        assert contents(target) == contents(model(1.0 if has_lock else 2.0))
        saves[0].result()
    assert restored(saved) == 2


def test_a_file_system_without_locks_is_used_all_the_same(saved, monkeypatch):
    def refuse(*args):
        raise portalocker.LockException(OSError(errno.ENOLCK, "No locks available"))

    monkeypatch.setattr(portalocker, "lock", refuse)
    compat.save(saved, model(2.0), overwrite=True)
    assert restored(saved) == 2


KILLED_WHILE_WRITING = """
import os, pathlib, signal, sys, threading
import compat, numpy as np

def kill_at_the_first_data(folder=pathlib.Path(sys.argv[1]).parent):
    while not any(folder.glob("*/*tmp*/*/d/*")):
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
    (unfinished,) = saved.parent.rglob("*orbax-checkpoint-tmp*")
    with pytest.raises(compat.CheckpointError, match="incomplete"):
        restored(unfinished)
    compat.save(path, model(2.0), overwrite=True)
    assert restored(path) == 2 and not any(saved.parent.rglob("*tmp*"))


def flip_a_bit(file):
    if data := bytearray(file.read_bytes()):
        data[len(data) // 2] ^= 1
        file.write_bytes(data)


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 20), flip_a_bit])
def test_a_damaged_file_is_harmless_or_an_error(saved, damage):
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


def test_a_flipped_bit_names_its_array_and_spares_the_others(tmp_path):
    weights = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)  # these do not compress
    compat.save(tmp_path / "a", {"hit": {"w": weights}, "spared": {"w": 5}})
    for file in (tmp_path / "a").rglob("d/*"):
        flipped = bytes([weights[99] ^ 1, *weights[100:140]])
        file.write_bytes(file.read_bytes().replace(weights[99:140].tobytes(), flipped))
    target = {"hit": {"w": 0 * weights}, "spared": {"w": 0}}
    with refused(target, match="differ from what was written:\n  hit/w\n"):
        compat.restore(tmp_path / "a", target)
    compat.restore(tmp_path / "a", target["spared"], at="spared")
    assert target["spared"] == {"w": 5}


def test_the_index_of_a_very_large_checkpoint_is_followed(tmp_path):
    config = {"max_inline_value_bytes": 1, "max_decoded_node_bytes": 200}  # so that it is deep
    spec = {"driver": "ocdbt", "config": config, "base": f"file://{tmp_path}/ocdbt.process_0/"}
    store, names = tensorstore.KvStore.open(spec).result(), [f"layers.{n}.w" for n in range(60)]
    with tensorstore.Transaction() as transaction:
        for name in names:
            store.with_transaction(transaction)[f"{name}/0"] = f"<{name}>"
    checksums.record(epath.Path(tmp_path))
    for file in tmp_path.rglob("d/*"):
        file.write_bytes(file.read_bytes().replace(b"<layers.47.w>", b"<layers.46.w>"))
    assert checksums.damaged(epath.Path(tmp_path), names, 1) == ["layers.47.w"]


def test_a_changed_plain_value_is_an_error(tmp_path):
    compat.save(tmp_path / "a", {"shard": "part-06"})
    file = tmp_path / "a/_METADATA"
    file.write_text(file.read_text().replace("part-06", "part-07"))
    with pytest.raises(compat.CheckpointError, match="damaged"):
        compat.restore(tmp_path / "a", {"shard": ""})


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
    assert metadata["custom_metadata"]["nnx_compat_layout"] == 2
    metadata["custom_metadata"]["nnx_compat_layout"] = 3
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


@pytest.mark.parametrize(
    "path", ["file/below", "ftp://host/a", "s3://a/b", Path("s3://a/b"), "", None]
)
def test_a_path_that_cannot_be_written_is_named(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(compat.CompatError):
        compat.save(path, model(1.0))
    assert os.listdir() == ["file"]
