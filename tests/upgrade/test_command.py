"""What `compat upgrade` takes back, its options, and how it ends."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCALER = """
    import jax.numpy as jnp
    from flax import nnx

    class Scaler(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(()))
            self.size = 1

    @nnx.jit
    def double(scaler):
        scaler.w.value *= 2
        return scaler

    scaler = Scaler()
    scaler = double(scaler)
"""
DROPOUTS = """
    import jax.numpy as jnp
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.25, rngs=rngs))
    print(nnx.jit(lambda model: model(jnp.arange(32.0)).sum())(model))
"""


def test_a_wrong_conversion_is_taken_back_and_a_right_one_stays(folder):
    """Outside `vmap`, `x` has another shape."""
    folder.write(f"""{SCALER}
    @nnx.vmap(in_axes=(None, 0))
    def apply(scaler, x):
        scaler.size = x.shape[0]
        return scaler.w.value * x / scaler.size

    print(apply(scaler, jnp.ones((2, 3))))
    """)
    numbers = folder.numbers("main.py")
    out, _ = folder.upgrade("main.py")
    assert "NC121 it was taken back: in tree mode, call 1 of _apply differed" in out
    text = folder.texts["main.py"]
    assert "graph_updates=True)\ndef apply(scaler, x):\n    scaler.size" in text
    assert "@compat.jit\ndef double" in text and "\ndouble(scaler)" in text
    assert folder.numbers_in_tree_mode("main.py") == numbers


def test_so_is_one_that_only_a_printed_number_shows_and_a_time_does_not_count(folder):
    folder.write("""
    import time
    import jax
    from flax import nnx

    rngs = nnx.Rngs(noise=0)
    same = rngs
    with nnx.split_rngs(rngs, splits=3):
        nnx.vmap(lambda rngs: jax.random.normal(rngs.noise()))(rngs)
        print("keys:", same.noise.key.value.size)
    print("time:", time.time_ns())
    """)
    out, _ = folder.upgrade("main.py")
    assert "taken back: the program printed `keys: 1` in place of `keys: 3`" in out
    assert "time" not in out and "with compat.split_rngs" in folder.texts["main.py"]


def test_diff_writes_nothing_and_calls_bounds_each_run(folder):
    folder.write(f"{SCALER}\n    while True:\n        scaler = double(scaler)\n")
    before = folder.texts
    patch, summary = folder.upgrade("--diff", "--calls", "3", "--python", sys.executable, "main.py")
    assert folder.texts == before and summary.count(": 3 calls and") == 2
    assert summary.startswith("compat upgrade will run `main.py` several times")
    assert patch.startswith("--- main.py\n") and "\n-@nnx.jit\n+@compat.jit\n" in patch


def test_a_change_of_the_environment_is_told_from_a_fault_of_the_rewrite(folder):
    folder.write(
        f"{SCALER}\n    import os\n    double(Scaler()).w.value += len(os.getenv('NEW', ''))\n"
    )
    (other := folder.path / "other").write_text(f'#!/bin/sh\nNEW=1 exec "{folder.python}" "$@"\n')
    other.chmod(0o755)
    out, _ = folder.upgrade("--python", str(other), "main.py", status=1)
    assert "Verified in tree mode" in out and "the cause is a change of JAX or Flax" in out
    assert "@compat.jit\n" in folder.texts["main.py"]


def test_new_masks_are_offered_and_their_verdict_says_what_was_not_compared(folder):
    folder.write(DROPOUTS)
    out, _ = folder.upgrade("main.py")
    assert "--new-masks would" in out and "with_old_rngs" in folder.texts["main.py"]
    out, _ = folder.upgrade("--new-masks", "main.py")
    assert "None of that could be compared with the original" in out
    text = folder.texts["main.py"]
    assert "with_old_rngs" not in text and "graph" not in text
    assert folder.numbers_in_tree_mode("main.py")


def test_a_needless_pin_goes_unless_it_is_to_be_ignored(folder):
    folder.write("""
    import compat
    print(compat.jit(abs, graph=True, graph_updates=True)(-1.0))
    print(compat.vmap(abs, graph=True)(compat.jit(lambda x: x[None])(2)))  # compat: ignore
    """)
    folder.upgrade("main.py")
    assert "compat.jit(abs)(" in folder.texts["main.py"]
    assert "compat.vmap(abs, graph=True)(" in folder.texts["main.py"]


def test_paths_stay_where_the_program_could_not_load_its_old_checkpoints(folder, programs):
    text = (programs / "checkpoints/main.py").read_text().partition('if "resume"')[0]
    loader = 'ocp.StandardCheckpointer().restore("saved", nnx.state(optimizer))'
    folder.write(f"""{text}
print(step(optimizer, jnp.ones(8)))
if "resume" in sys.argv:
    import orbax.checkpoint as ocp
    nnx.update(optimizer, {loader})
""")
    out, _ = folder.upgrade("main.py")
    assert out.count("could not load old checkpoints") == 2
    assert "OldOptimizer" in folder.texts["main.py"] and "with_old_rngs" in folder.texts["main.py"]


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("1 / 0", 2, "ZeroDivisionError"),
        ("import random; scaler.w.value += random.random()", 1, "does not repeat its own run"),
        ("assert 'compat' not in globals()", 1, "without any conversion"),
    ],
    ids=["fails", "varies", "fails once migrated"],
)
def test_nothing_is_written_unless_it_verified(folder, ending, status, message):
    folder.write(f"{SCALER}\n    {ending}\n")
    before = folder.texts
    assert message in "".join(folder.upgrade("main.py", status=status))
    assert folder.texts == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "cannot open missing.py"),
        (["--python", "missing", "main.py"], "--python missing: No such file"),
        (["--python", "true", "main.py"], "needs Flax and nnx-compat"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(folder, arguments, message):
    folder.write(SCALER)
    _, err = folder.upgrade(*arguments, status=2)
    assert message in err and "Run 1" not in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_ends_the_run_and_leaves_nothing(folder, tmp_path_factory, number):
    folder.write("import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(600)\n")
    scratch, pid = tmp_path_factory.mktemp("scratch"), folder.path / "pid"
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = f"{default}; import runpy; runpy.run_module('compat', run_name='__main__')"
    with folder.start("-c", command, "upgrade", "main.py", TMPDIR=str(scratch)) as process:
        while process.poll() is None and not pid.is_symlink():
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait() in (128 + number, -signal.SIGKILL)
    deadline = time.monotonic() + 60
    while is_running(os.readlink(pid)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(os.readlink(pid)) and not list(scratch.iterdir())


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False
