"""Time and peak memory of checkpoints, beside stock Orbax, at two sizes ten times apart.

    python benchmarks/checkpoints.py

On Linux. The peers take turns, and each `save` and `restore` has a process of its own. Weights are
random, since constant ones compress to nothing. Memory is the growth of the resident set during the
call, in copies of the model. Both sides start from the model, so Orbax's time includes `nnx.state`.
"""

import argparse
import functools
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


built = functools.cache(build)


@contextmanager
def save(is_ours: bool, path: Path, megabytes: int) -> Ready:
    model = built(megabytes)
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
    model, path = built(megabytes), path.with_name("steps")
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


def measure(work: str, sides: list[bool], folder: str, megabytes: int) -> list[list[float]]:
    """The seconds and the copies for each side in turn."""

    def once(is_ours: bool, size: int) -> list[float]:
        with WORK[work](is_ours, Path(folder, f"{is_ours}-{size}"), size) as call:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before, start = resident_megabytes("VmRSS"), time.perf_counter()
            jax.block_until_ready(call())
            return [time.perf_counter() - start, (resident_megabytes("VmHWM") - before) / size]

    for is_ours in set(sides):  # loads the libraries and starts their threads
        once(is_ours, 1)
    return [once(is_ours, megabytes) for is_ours in sides]


def compare(work: str, folder: str, megabytes: int, rounds: int) -> str:
    turns = [number % 4 in (0, 3) for number in range(2 * rounds)]
    # A call of some milliseconds differs more between processes than between the peers.
    processes = [3 * turns] if WORK[work] is save_in_background else [[turn] for turn in turns]
    figures: dict[bool, list[list[float]]] = {True: [], False: []}
    for sides in processes:
        job = json.dumps([work, sides, folder, megabytes])
        output = subprocess.check_output([sys.executable, __file__, "--one", job])
        for is_ours, figure in zip(sides, json.loads(output), strict=True):
            figures[is_ours].append(figure)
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
    parser.add_argument("--rounds", type=int, default=3, help="each figure is their median")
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
