"""What `compat record` and `compat verify` add to a training run, in time and in bytes.

python benchmarks/recording.py [--calls N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = ((4, 32, 32), (40, 32, 32), (4, 1024, 32), (4, 1024, 1024))
"""Layers, width and batch."""


def train(layers: int, width: int, batch: int, calls: int, last_bits: bool) -> None:
    """Prints the seconds of the first call, and of a later one."""
    import jax
    import optax
    from flax import nnx

    import compat

    @compat.jit
    def step(model: nnx.Module, optimizer: compat.Optimizer, x: jax.Array) -> jax.Array:
        loss, grads = compat.value_and_grad(lambda m: (m(x) ** 2).mean(), wrt=nnx.Param)(model)
        optimizer.update(model, grads)
        return loss

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(width, width, rngs=rngs) for _ in range(layers)))
    optimizer = compat.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
    if last_bits:  # as under another JAX. Equal bits would leave `verify` less to do.
        weights = compat.state(model)
        compat.update(model, jax.tree.map(lambda weight: weight * (1 + 2.0**-23), weights))
    x, times = jax.random.normal(rngs(), (batch, width)), []
    for _ in range(calls):
        start = time.perf_counter()
        step(model, optimizer, x).block_until_ready()
        times.append(time.perf_counter() - start)
    print(times[0], sorted(times[1:])[calls // 2 - 1], file=sys.stderr)


def seconds(tool: list[str], arguments: list[str]) -> list[float]:
    command = [sys.executable, *tool, __file__, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return list(map(float, done.stderr.splitlines()[0].split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--train", type=int, nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--last-bits", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(*args.train, args.calls, args.last_bits)
    print("| Layers, width, batch | Step | Under record | Under verify | First call | Per call |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "run.rec"
        for size in SIZES:
            arguments = ["--calls", str(args.calls), "--train", *map(str, size)]
            first, step = seconds([], arguments)
            first_recorded, recorded = seconds(
                ["-m", "compat", "record", f"--output={file}"], arguments
            )
            first_verified, verified = seconds(
                ["-m", "compat", "verify", f"--against={file}"], [*arguments, "--last-bits"]
            )
            times = [f"{1e3 * each:.2f} ms ({each / step:.1f})" for each in (recorded, verified)]
            cells = [", ".join(map(str, size)), f"{1e3 * step:.2f} ms", *times]
            cells += [
                f"{first:.1f}, {first_recorded:.1f}, {first_verified:.1f} s",
                f"{file.stat().st_size / args.calls / 1e3:.1f} kB",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
