"""Time and peak memory of checkpoints, beside stock Orbax, at two sizes ten times apart.

    python benchmarks/checkpoints.py

Each measurement has a process of its own, on Linux, and the peers take turns. The weights are
random, since constant ones compress to nothing. Memory is the growth of the resident set during the
call, in copies of the model. Both sides start from the model, so Orbax's time includes `nnx.state`.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from flax import nnx

import compat

LAYERS = 64
Ready = Iterator[Callable[[], object]]


def build(megabytes: int) -> nnx.Module:
    width, rngs = int((megabytes * 2**20 / 4 / LAYERS) ** 0.5), nnx.Rngs(0)
    uniform = nnx.initializers.uniform()
    layers = (nnx.Linear(width, width, kernel_init=uniform, rngs=rngs) for _ in range(LAYERS))
    model = nnx.Sequential(*layers)
    jax.block_until_ready(nnx.state(model))
    return model


@contextmanager
def save(is_ours: bool, path: Path, megabytes: int) -> Ready:
    model = build(megabytes)
    shutil.rmtree(path, ignore_errors=True)

    def with_orbax() -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, nnx.state(model))

    yield (lambda: compat.save(path, model)) if is_ours else with_orbax


@contextmanager
def restore(is_ours: bool, path: Path, megabytes: int) -> Ready:
    model = compat.eval_shape(lambda: build(megabytes))
    for file in filter(Path.is_file, path.rglob("*")):  # both sides read from the system's cache
        with file.open("rb") as stream:
            while stream.read(2**20):
                pass
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])

    def with_compat() -> object:
        compat.restore(path, model)
        return jax.tree.leaves(compat.state(model))

    def with_orbax() -> object:
        shapes = jax.tree.map(lambda x: x.update(sharding=device), nnx.state(model))
        with ocp.StandardCheckpointer() as checkpointer:
            nnx.update(model, state := checkpointer.restore(path, shapes))
        return jax.tree.leaves(state)

    yield with_compat if is_ours else with_orbax


@contextmanager
def save_in_background(is_ours: bool, path: Path, megabytes: int) -> Ready:
    model, path = build(megabytes), path.with_name("steps")
    with (compat if is_ours else ocp).CheckpointManager(path) as manager:
        if is_ours:
            yield lambda: manager.save(0, model)
        else:
            yield lambda: manager.save(0, args=ocp.args.StandardSave(nnx.state(model)))
    shutil.rmtree(path)


WORK = {
    "`save`": save,
    "`restore`, abstract target": restore,
    "`CheckpointManager.save`, until the loop goes on": save_in_background,
}


def resident_megabytes(field: str) -> float:
    (size,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(size) / 1024


def measure(work: str, is_ours: bool, folder: str, megabytes: int) -> tuple[float, float]:
    figures = []
    # The first loads the libraries. A call of some milliseconds is repeated, since it is noisy.
    for size in (1, *[megabytes] * (3 if WORK[work] is save_in_background else 1)):
        with WORK[work](is_ours, Path(folder, f"{is_ours}-{size}"), size) as call:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before, start = resident_megabytes("VmRSS"), time.perf_counter()
            jax.block_until_ready(call())
            seconds = time.perf_counter() - start
            figures.append((seconds, (resident_megabytes("VmHWM") - before) / size))
    return statistics.median_low(figures[1:])


def compare(work: str, folder: str, megabytes: int, rounds: int) -> str:
    figures: dict[bool, list[list[float]]] = {True: [], False: []}
    for number in range(rounds):
        for is_ours in (True, False)[:: -1 if number % 2 else 1]:
            command = [
                sys.executable,
                __file__,
                "--one",
                json.dumps([work, is_ours, folder, megabytes]),
            ]
            figures[is_ours].append(json.loads(subprocess.check_output(command)))
    (ours, our_copies), (theirs, their_copies) = (
        map(statistics.median, zip(*figures[is_ours], strict=True)) for is_ours in (True, False)
    )
    return (
        f"| {work} | {megabytes:,} MB | {ours:.3g} s | {theirs:.3g} s | {ours / theirs:.2f} "
        f"| {our_copies:.2f} | {their_copies:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=200, help="of the smaller model")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(*args.one)))
        return
    print(
        "| | Model | Time | Orbax | Ratio | Added copies | Orbax |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for work in WORK:
            for size in (args.megabytes, 10 * args.megabytes):
                print(compare(work, folder, size, args.rounds), flush=True)


if __name__ == "__main__":
    main()
