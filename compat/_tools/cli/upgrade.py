"""Take a program into tree mode, and prove by running it that its numbers stay.

Run this on the Flax where the program works. It records, audits and migrates the program, converts
what needs graph mode, and takes back each conversion that does not verify. So the program runs
several times: give it arguments for a short run that reaches much of its code, or use --calls.

Exit status: 0 verified, 1 not verified, 2 the tool or the program failed.
"""

import argparse

from compat._tools.running import program
from compat._tools.verify import options

HELP = "take a program into tree mode, and verify it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [OPTIONS] {program.USAGE}"
    add = parser.add_argument
    add("--python", metavar="PATH", help="also verify with this Python, which has the new Flax")
    add("--diff", action="store_true", help="write nothing, and print a patch")
    add("--new-masks", action="store_true", help="where dropout masks cannot be kept, change them")
    options.add_calls(parser)
    program.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from compat._tools.upgrade.runner import Options, upgrade

    chosen = Options(python=args.python, diff=args.diff, calls=args.calls, new_masks=args.new_masks)
    return upgrade(program.UserProgram.from_arguments(args), chosen)
