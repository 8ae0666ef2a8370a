"""The cost of a call, with all peers interleaved in one process. Prints Markdown tables."""

import argparse
import importlib.metadata
import json
import os
import platform
from pathlib import Path

import jax
import workloads
from measuring import Timer
from peers import FLOOR

from compat_engine.plan import native

WORKLOADS = workloads.TIMES | workloads.BYTES


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"all, {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--models", nargs="+", choices=["mlp", "transformer"], default=["mlp"])
    parser.add_argument("--sizes", nargs="+", type=int, default=[140, 1400], help="in arrays")
    parser.add_argument(
        "--compile-up-to",
        type=int,
        default=140,
        metavar="SIZE",
        help=f"the largest size for {', '.join(workloads.COMPILING)} (default: 140)",
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--plot", type=Path, help="draw the empty step into this image")
    options = parser.parse_args()
    names = options.workloads or ["empty", "train"]
    options.workloads = list(WORKLOADS) if names == ["all"] else names
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if options.plot and "empty" not in options.workloads:
        parser.error("--plot needs the workload `empty`")
    return options


def describe_machine():
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("flax", "jax"))
    device = jax.devices()[0].device_kind
    python = f"Python {platform.python_version()} ({native.describe()})"
    return f"{versions}, {python}, {device}, {os.cpu_count()} cores"


def print_table(name, columns):
    """Each cell has the figure, and its ratio to the floor or else to Flax in the same mode."""
    unit, scale = ("ms", 1e3) if name in workloads.TIMES else ("kB", 1e-3)
    first = next(iter(columns.values()))
    print(f"\n{name}: {unit} (ratio to {FLOOR if FLOOR in first else 'nnx in the same mode'})\n")
    print("| |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for peer in first:
        cells = []
        for figures in columns.values():
            base = figures.get(FLOOR) or figures.get(peer.replace("compat", "nnx"))
            ratio = f" ({figures[peer] / base:.2f})" if base else ""
            cells.append(f"{figures[peer] * scale:,.{3 if unit == 'ms' else 1}f}{ratio}")
        print(f"| {peer} |", " | ".join(cells), "|", flush=True)


def plot(columns, kind, sizes, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for peer in columns[f"{kind} {sizes[0]}"]:
        times = [columns[f"{kind} {size}"][peer] * 1e3 for size in sizes]
        style = "-" if peer.startswith("compat") else ":" if peer == FLOOR else "--"
        axes.loglog(sizes, times, style, marker="o", markersize=3, label=peer)
    axes.set(xlabel="arrays in model and optimizer", ylabel="ms per call")
    axes.set_title(f"Empty jitted step, {kind}\n{describe_machine()}", fontsize="medium")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    options, results = parse_arguments(), {}
    print(describe_machine())
    for name in options.workloads:
        limit = options.compile_up_to if name in workloads.COMPILING else max(options.sizes)
        columns = {
            f"{kind} {size}": WORKLOADS[name](kind, size, Timer(options.rounds))
            for kind in options.models
            for size in options.sizes
            if size <= limit
        }
        if columns:
            print_table(name, results.setdefault(name, columns))
        else:
            print(f"\n{name}: left out, since no size is within --compile-up-to {limit}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.plot:
        plot(results["empty"], options.models[0], options.sizes, options.plot)


if __name__ == "__main__":
    main()
