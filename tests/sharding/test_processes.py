import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_training.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(commands, devices, tool=(), python=sys.executable, program=EXAMPLE):
    """The output of each process. None outlives the call."""
    environment = {name: x for name, x in os.environ.items() if "_proxy" not in name.lower()}
    environment["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in commands:
            command = [python, *tool, program, *arguments]
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.mark.slow
def test_two_processes_get_the_losses_of_one():
    (alone,) = run_together([[]], devices=4)
    assert len(losses(alone)) == 10
    assert np.mean(losses(alone)[5:]) < np.mean(losses(alone)[:5])
    cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", "2", "--process-id"]
    for output in run_together([[*cluster, "0"], [*cluster, "1"]], devices=2):
        assert "processes: 2, mesh: {'data': 2, 'model': 2}" in output
        np.testing.assert_allclose(losses(output), losses(alone), rtol=1e-4)


@pytest.mark.slow
def test_each_process_has_a_recording_of_its_own(tmp_path):
    def run(*tool):
        cluster = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", "2", "--process-id"]
        return run_together([[*cluster, "0"], [*cluster, "1"]], 2, ("-m", "compat", *tool))

    run("record", "--calls=3", f"--output={tmp_path / 'a.rec'}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.rec.0", "a.rec.1"]
    for output in run("verify", f"--against={tmp_path / 'a.rec'}"):
        assert "the same\n" in output and "Compared 3 of 3 recorded calls" in output
