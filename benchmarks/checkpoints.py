"""Peak memory and time of a restore, beside stock Orbax, at two sizes ten times apart.

    python benchmarks/checkpoints.py

Each figure comes from a process of its own, on Linux. Memory is the growth of the resident set, in
copies of the model, with the target's own arrays counted.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from flax import nnx

import compat

LAYERS = 64


def build(megabytes: int) -> nnx.Module:
    width = int((megabytes * 2**20 / 4 / LAYERS) ** 0.5)
    ones, rngs = (lambda key, shape, dtype: jnp.ones(shape, dtype)), nnx.Rngs(0)
    layers = (nnx.Linear(width, width, kernel_init=ones, rngs=rngs) for _ in range(LAYERS))
    return nnx.Sequential(*layers)


def into_abstract(path: Path, megabytes: int) -> object:
    model = compat.eval_shape(lambda: build(megabytes))
    compat.restore(path, model)
    return compat.state(model)


def into_built(path: Path, megabytes: int) -> object:
    model = build(megabytes)
    compat.restore(path, model)
    return compat.state(model)


def with_orbax(path: Path, megabytes: int) -> object:
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path)


WAYS = {
    "`restore`, abstract target": into_abstract,
    "`restore`, built target": into_built,
    "Orbax's `StandardCheckpointer`": with_orbax,
}


def resident_megabytes(field: str) -> float:
    (size,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(size) / 1024


def measure(way: str, folder: Path, megabytes: int) -> str:
    WAYS[way](folder / "1", 1)  # loads the libraries and starts their threads
    before, start = resident_megabytes("VmRSS"), time.perf_counter()
    jax.block_until_ready(WAYS[way](folder / str(megabytes), megabytes))
    seconds = time.perf_counter() - start
    return f"{(resident_megabytes('VmHWM') - before) / megabytes:.2f} copies, {seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description="Peak memory of a restore.")
    parser.add_argument("--megabytes", type=int, default=200, help="of the smaller model")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(measure(args.one[0], Path(args.one[1]), args.megabytes))
        return
    sizes = args.megabytes, 10 * args.megabytes
    print(f"| | {sizes[0]} MB | {sizes[1]} MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for size in {1, *sizes}:
            compat.save(f"{folder}/{size}", build(size))
        for way in WAYS:
            command = [sys.executable, __file__, "--one", way, folder, "--megabytes"]
            cells = (subprocess.check_output([*command, str(size)], text=True) for size in sizes)
            print(f"| {way} | {' | '.join(map(str.strip, cells))} |")


if __name__ == "__main__":
    main()
