"""The table of docs/performance.md. A cell has the range over compat's three modes."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import workloads
from measuring import Timer
from overhead import describe_machine
from peers import FLOOR, MODES

FLAX, LEGACY = "nnx {mode}", "nnx legacy"
ROWS = [
    ("empty", 50, [FLOOR]),
    ("empty", 1400, [FLOOR]),
    ("empty", 1400, [LEGACY, "nnx tree", "nnx.jit_partial", "equinox.filter_jit"]),
    ("empty", 14000, [FLOOR]),
    ("train", 140, [FLOOR]),
    ("train-donated", 140, [FLOOR]),
    *((name, 1400, [FLAX]) for name in ("split", "state", "merge", "update")),
    *((name, 50, [FLAX]) for name in ("set", "dict-subclass", "tuple-keys")),
    *((name, 50, ["without {mode}"]) for name in ("captured-tables", "fixed-tables")),
    *((name, 50, [FLAX]) for name in ("inline-cond", "inline-scan", "scan")),
]
KINDS = "mlp", "transformer"


def cell(seconds, peer):
    pairs = [(seconds[f"compat {m}"], seconds.get(peer.format(mode=m))) for m in MODES]
    pairs = [(ours, theirs) for ours, theirs in pairs if theirs]
    if not pairs:
        return ""
    if peer == FLOOR:
        figures, form = [ours / theirs for ours, theirs in pairs], "{:.2f}-{:.2f} times as long"
    elif peer.startswith("without"):
        figures, form = [(ours - theirs) * 1e3 for ours, theirs in pairs], "{:.2f}-{:.2f} ms more"
    else:
        figures, form = [theirs / ours for ours, theirs in pairs], "{:.1f}-{:.1f} times as fast"
    return form.format(min(figures), max(figures))


def measure(name, kind, arrays, peers, rounds):
    wanted = {peer.format(mode=m) for peer in [*peers, "compat {mode}"] for m in MODES}
    # A long comparison has few rounds; a close one needs many.
    timer = Timer(rounds * (8 if peers == [FLOOR] else 1), wanted.__contains__)
    return workloads.TIMES[name](kind, arrays, timer)


def alone(*args):
    """In a process of its own, since the heap that one row leaves slows down the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="only these rows")
    parser.add_argument("--sizes", nargs="+", type=int, help="only the rows with these arrays")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(describe_machine(), "\n\n| Work | Arrays | Against | MLP | Transformer |")
    print("|---|--:|---|---|---|")
    for name, arrays, peers in ROWS:
        if name in (options.workloads or [name]) and arrays in (options.sizes or [arrays]):
            results = [alone(name, kind, arrays, peers, options.rounds) for kind in KINDS]
            for peer in peers:
                cells = " | ".join(cell(seconds, peer) for seconds in results)
                print(
                    f"| {name} | {arrays:,} | {peer.removesuffix(' {mode}')} | {cells} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
