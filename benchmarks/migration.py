"""The CPU time of `compat migrate --diff` on a folder, beside that of parsing its NNX files.

python benchmarks/migration.py FOLDER [--rounds N] [options of compat migrate]
"""

import argparse
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import libcst

IMPORTS_NNX = re.compile(rb"^[ \t]*(?:from flax\b.*|import flax\.)\bnnx\b", re.MULTILINE)


def nnx_files(folder: Path) -> list[bytes]:
    contents = (path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return [content for content in contents if IMPORTS_NNX.search(content)]


def time_parsing(files: list[bytes]) -> float:
    start = time.process_time()
    for content in files:
        libcst.parse_module(content)
    return time.process_time() - start


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_migration(folder: Path, options: list[str]) -> tuple[float, float | None]:
    """The CPU seconds of the whole command, and the wall seconds until its first patch, if any."""
    command = [sys.executable, "-m", "compat", "migrate", "--diff", *options, str(folder)]
    cpu_before, start = children_cpu_seconds(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as messages:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=messages) as process:
            assert process.stdout is not None
            first_patch = time.perf_counter() - start if process.stdout.read(1) else None
            process.stdout.read()
        messages.seek(0)
        if "would be rewritten" not in (said := messages.read()):
            sys.exit(f"migrate did not finish:\n{said}")
    return children_cpu_seconds() - cpu_before, first_patch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="the figures are medians of these")
    args, options = parser.parse_known_args()
    files = nnx_files(args.folder)
    if not files:
        parser.error(f"no file in {args.folder} imports flax.nnx")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds = [
        (time_parsing(files), *time_migration(args.folder, options)) for _ in range(args.rounds)
    ]
    parsing, migration, first_patches = zip(*rounds, strict=True)
    ratio = statistics.median(m / p for m, p in zip(migration, parsing, strict=True))
    first = "none" if None in first_patches else f"{statistics.median(first_patches):.2f} s"
    lines = sum(content.count(b"\n") for content in files)
    print(f"NNX files            {len(files)}, with {lines:,} lines")
    print(f"libcst.parse_module  {statistics.median(parsing):.2f} CPU s")
    print(f"migrate --diff       {statistics.median(migration):.2f} CPU s")
    print(f"ratio                {ratio:.2f}")
    print(f"first patch          {first}")


if __name__ == "__main__":
    main()
