"""The table of docs/performance.md. A cell has the range over compat's three modes."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import workloads
from measuring import Timer
from overhead import describe_machine
from peers import FLOOR, MODES, PLAIN

FLAX, LEGACY, TREE, FASTER = "nnx {mode}", "nnx legacy", "nnx tree", "nnx, faster mode"
KINDS = "mlp", "transformer"


class Row(NamedTuple):
    work: str
    arrays: int
    peers: list[str]
    rounds: int = 15
    processes: int = 1
    """A close comparison needs several, since each process has its own luck with memory."""
    kinds: tuple[str, ...] = KINDS


ROWS = [
    *(Row(n, 336, [FASTER, PLAIN], 15, 3, KINDS[:1]) for n in ("vmap", "grad", "default-grad")),
    *(Row(n, 336, [FASTER, PLAIN], 7, 3, KINDS[:1]) for n in ("trace", "trace-new-model")),
    Row("empty", 50, [FLOOR], 60),
    Row("empty", 1400, [FLOOR], 60, 5),
    Row("empty", 1400, [PLAIN, LEGACY, TREE, "nnx.jit_partial", "equinox.filter_jit"]),
    Row("empty", 14000, [FLOOR], 60),
    Row("train", 140, [FLOOR], 60, 5),
    Row("train", 140, [PLAIN, LEGACY, TREE]),
    Row("train-donated", 140, [FLOOR], 60, 3),
    *(Row(name, 1400, [FLAX], 5) for name in ("split", "state", "merge", "update")),
    *(Row(name, 50, [FLAX], 5) for name in ("set", "dict-subclass", "tuple-keys")),
    *(Row(name, 50, ["without {mode}"]) for name in ("captured-tables", "fixed-tables")),
    *(Row(name, 50, [FLAX], 5) for name in ("inline-cond", "inline-scan", "scan")),
]


def cell(runs, peer):
    """`runs` has the seconds that each process measured."""
    if peer in (FLOOR, PLAIN):
        compare, form = lambda ours, theirs: ours / theirs, "{:.2f}-{:.2f} times as long"
    elif peer.startswith("without"):
        compare, form = lambda ours, theirs: (ours - theirs) * 1e3, "{:.2f}-{:.2f} ms more"
    else:
        compare, form = lambda ours, theirs: theirs / ours, "{:.3g}-{:.3g} times as fast"
    figures = [
        statistics.median(compare(run[f"compat {m}"], run[peer.format(mode=m)]) for run in runs)
        for m in MODES
        if runs and peer.format(mode=m) in runs[0]
    ]
    return form.format(min(figures), max(figures)) if figures else ""


def measure(row, kind):
    peers = [*row.peers, "compat {mode}", *([LEGACY, TREE] if FASTER in row.peers else [])]
    wanted = {peer.format(mode=m) for peer in peers for m in MODES}
    seconds = workloads.TIMES[row.work](kind, row.arrays, Timer(row.rounds, wanted.__contains__))
    if FASTER in row.peers:
        seconds[FASTER] = min(seconds[peer] for peer in (LEGACY, TREE) if peer in seconds)
    return seconds


def alone(*args):
    """In a process of its own, since the heap that one row leaves slows down the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="only these rows")
    parser.add_argument("--sizes", nargs="+", type=int, help="only the rows with these arrays")
    options = parser.parse_args()
    print(describe_machine(), "\n\n| Work | Arrays | Against | MLP | Transformer |")
    print("|---|--:|---|---|---|")
    for row in ROWS:
        name, arrays = row.work, row.arrays
        if name in (options.workloads or [name]) and arrays in (options.sizes or [arrays]):
            runs = {kind: [alone(row, kind) for _ in range(row.processes)] for kind in row.kinds}
            for peer in row.peers:
                cells = " | ".join(cell(runs.get(kind, []), peer) for kind in KINDS)
                against = peer.removesuffix(" {mode}")
                print(f"| {name} | {arrays:,} | {against} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
