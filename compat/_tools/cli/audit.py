"""Run a program in legacy mode, and report what keeps each transform out of tree mode.

The report follows the program's own output. With --format json that output goes to stderr, so
that stdout holds only the JSON. Only this process is watched, so run pytest without -n.

Exit status: 0 done, 1 --require is not met, 2 the tool or the program failed.
"""

import argparse
from pathlib import Path

from compat._tools.running import program

HELP = "run a program and report what keeps it out of tree mode"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [OPTIONS] {program.USAGE}"
    add = parser.add_argument
    add("--output", metavar="FILE", type=Path, help="also write JSON, for `compat migrate --audit`")
    add("--format", choices=("text", "json", "github"), default="text", help="default: text")
    add("--require", choices=("shared", "tree"), help="exit with 1 if a site needs a wider mode")
    program.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from compat._tools.audit.runner import audit

    return audit(program.UserProgram.from_arguments(args), args.output, args.format, args.require)
