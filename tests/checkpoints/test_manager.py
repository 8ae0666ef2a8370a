import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import Gain, get, put

import compat
from compat._checkpoints.formats import checksums


def restored(manager, step=None):
    target = {"n": None}
    manager.restore(target, step)
    return target["n"]


@pytest.fixture
def gate(monkeypatch):
    """Holds each save in the background until it is set."""
    gate, record = threading.Event(), checksums.record
    monkeypatch.setattr(checksums, "record", lambda path: gate.wait(60) and record(path))
    return gate


@pytest.mark.parametrize("options", [{}, {"max_to_keep": 2, "save_interval_steps": 3}])
def test_it_keeps_the_steps_that_orbax_keeps(tmp_path, options):
    theirs = ocp.CheckpointManager(tmp_path / "b", options=ocp.CheckpointManagerOptions(**options))
    with compat.CheckpointManager(tmp_path / "a", **options) as ours, theirs:
        for step in (1, 2, 3, 3, 6, 7):
            force, args = step == 7, ocp.args.StandardSave({"n": step})
            assert ours.save(step, {"n": step}, force=force) == theirs.save(
                step, args=args, force=force
            )
            assert ours.all_steps() == list(theirs.all_steps())
            assert ours.latest_step() == theirs.latest_step()
    assert sorted(os.listdir(tmp_path / "a")) == sorted(os.listdir(tmp_path / "b"))
    for name in "ab":
        with compat.CheckpointManager(tmp_path / name) as manager:
            assert (restored(manager), restored(manager, 6)) == (7, 6)
    with ocp.CheckpointManager(tmp_path / "a") as stock:
        assert stock.restore(7) == {"n": 7}


def test_it_saves_the_values_of_the_moment(tmp_path, gate, mode):
    @compat.jit(donate_argnums=0)
    def step(model):
        put(model.w, get(model.w) + 1)

    def start():
        shuffler = np.random.default_rng(0)
        return {
            "model": Gain(jnp.zeros(2**18)),
            "seen": np.zeros(2**18),
            "log": [[1]],
            "rng": shuffler,
        }

    run = start()
    with compat.CheckpointManager(tmp_path) as manager:
        manager.save(0, run)
        step(run["model"])
        run["seen"] += 1
        run["log"][0].append(run["rng"].random())
        assert not (tmp_path / "0").exists()
        gate.set()
        manager.restore(run)
    assert not get(run["model"].w).any() and not run["seen"].any() and run["log"] == [[1]]
    assert run["rng"].random() == start()["rng"].random()


@pytest.mark.parametrize(
    "notice",
    [
        lambda manager: manager.wait_until_finished(),
        lambda manager: manager.save(4, {"n": 4}),
        lambda manager: [(manager.save(3, {"n": 3}), time.sleep(0.05)) for _ in range(600)],
        lambda manager: manager.__exit__(None, None, None),
        restored,
    ],
)
def test_a_failed_save_is_raised_and_costs_no_earlier_step(tmp_path, monkeypatch, notice):
    def fail(path):
        raise OSError("No space left on device")

    with compat.CheckpointManager(tmp_path, max_to_keep=1, save_interval_steps=2) as manager:
        manager.save(0, {"n": 0})
        manager.wait_until_finished()
        with monkeypatch.context() as patch:
            patch.setattr(checksums, "record", fail)
            manager.save(2, {"n": 2})
            with pytest.raises(compat.CheckpointError, match=r"Step 2 was not saved.*No space"):
                notice(manager)
        assert manager.all_steps() == [0] and restored(manager) == 0
    with compat.CheckpointManager(tmp_path, max_to_keep=1) as manager:
        assert manager.save(2, {"n": 2}) and restored(manager) == 2
    assert os.listdir(tmp_path) == ["2"]


@pytest.mark.skipif(sys.platform == "win32", reason="a signal would end the process")
def test_ctrl_c_lets_the_step_that_was_begun_finish(tmp_path, monkeypatch, gate, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    start = ocp.CheckpointManager.save

    def interrupted(*args, **kwargs):
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return start(*args, **kwargs)

    with compat.CheckpointManager(tmp_path) as manager:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ocp.CheckpointManager, "save", interrupted)
            manager.save(1, {"n": 1})
        assert not manager.save(1, {"n": 2})
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            manager.wait_until_finished()
        gate.set()
        assert restored(manager) == 1


def test_a_forced_step_never_outdates_a_later_one(tmp_path):
    with compat.CheckpointManager(tmp_path, max_to_keep=1) as manager:
        manager.save(9, {"n": 9})
        for step in (5, 9):
            with pytest.raises(compat.CheckpointError, match="already has step 9"):
                manager.save(step, {"n": 0}, force=True)
        assert restored(manager) == 9


def test_a_directory_with_other_things_than_steps_is_refused(tmp_path):
    compat.save(tmp_path / "one", {"n": 1})
    (tmp_path / "2024").mkdir()
    (tmp_path / "2024/notes.txt").write_text("mine")
    for name, message in {"one": "Use `compat.restore`", "": "2024 is no checkpoint"}.items():
        with pytest.raises(compat.CheckpointError, match=message):
            compat.CheckpointManager(tmp_path / name, max_to_keep=1)


def test_two_jobs_never_write_one_step(tmp_path, gate):
    with compat.CheckpointManager(tmp_path) as first, compat.CheckpointManager(tmp_path) as second:
        first.save(0, {"n": 1})
        with pytest.raises(compat.CheckpointError, match="Another job"):
            second.save(0, {"n": 2})
        gate.set()
        first.wait_until_finished()
        with pytest.raises(compat.CheckpointError, match="already has step 0"):
            second.save(0, {"n": 2})
        second.reload()
        assert restored(second) == 1


def test_a_new_run_in_an_old_directory_is_told_that_it_saves_nothing(tmp_path):
    with compat.CheckpointManager(tmp_path) as manager:
        manager.save(jnp.uint32(5), {"n": 5})
        with pytest.warns(UserWarning, match="Steps before 5 are not saved") as caught:
            assert not manager.save(0, {"n": 0})
    assert caught[0].filename == __file__


def test_bad_calls_are_named(tmp_path):
    for options in ({"max_to_keep": 0}, {"save_interval_steps": 0.5}):
        with pytest.raises(compat.ArgumentError, match="takes an int from 1 up"):
            compat.CheckpointManager(tmp_path, **options)
    with compat.CheckpointManager(tmp_path) as manager:
        with pytest.raises(compat.CheckpointError, match="has no steps"):
            restored(manager)
        with pytest.raises(compat.ArgumentError, match="`step` takes an int"):
            manager.save({"n": 0}, 0)
        with pytest.raises(compat.CheckpointError, match="cannot be saved"):
            manager.save(0, {"n": object()})
        with pytest.raises(compat.ArgumentError, match="inside a transform"):
            jax.jit(lambda x: manager.save(0, {"n": x}))(1)
        assert os.listdir(tmp_path) == [] and manager.save(0, {"n": 0})
        with pytest.raises(compat.CheckpointError, match=r"no step 1. Its latest: \[0\]"):
            restored(manager, 1)
    with pytest.raises(compat.CheckpointError, match="closed"):
        manager.save(1, {"n": 1})


@pytest.mark.slow
def test_a_program_that_forgets_to_close_it_keeps_its_last_step(tmp_path):
    program = "import sys, compat; compat.CheckpointManager(sys.argv[1]).save(3, {'n': 3})"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    with compat.CheckpointManager(tmp_path) as manager:
        assert restored(manager) == 3


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_a_training_that_is_killed_at_random_gets_the_losses_of_an_unbroken_one(tmp_path, devices):
    def start(name, steps):
        command = [
            sys.executable,
            Path(__file__).with_name("killed_training.py"),
            tmp_path / name,
            str(steps),
        ]
        flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
        return subprocess.Popen(command, env=os.environ | flags, stdout=subprocess.PIPE, text=True)

    def losses(name, steps):
        with start(name, steps) as process:
            *numbers, last = process.stdout.readlines()
        return int(numbers[0]), json.loads(last)

    chance, reached = random.Random(devices), 0
    for _ in range(4):
        with start("broken", 10**6) as process:
            for _ in range(chance.randrange(1, 6)):
                process.stdout.readline()
            time.sleep(chance.uniform(0, 0.3))
            process.kill()
            reached = max(reached, *map(int, process.stdout), 0)
        assert process.returncode == -9
    steps = reached + 24
    first, resumed = losses("broken", steps)
    assert first > 0 and resumed == losses("whole", steps)[1]
    assert len(os.listdir(tmp_path / "broken")) == 1
