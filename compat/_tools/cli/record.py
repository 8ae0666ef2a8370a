"""Run a program as it is, and record fingerprints of its numbers for `compat verify`.

Flax's own transforms stay in place. Only this process is watched, so run pytest without -n.

Exit status: 0 done, 2 the tool or the program failed, or there was nothing to record.
"""

import argparse
from pathlib import Path

from compat._tools.running import program
from compat._tools.verify import options

HELP = "run a program and record its numbers, before a migration"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s --output FILE [OPTIONS] {program.USAGE}"
    parser.add_argument("--output", metavar="FILE", type=Path, required=True, help="the recording")
    options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from compat._tools.verify.runner import record

    return record(options.Run.from_arguments(args), args.output)
