"""Run an unmodified program with compat's transforms in place of those of flax.nnx.

Flax's own layers keep calling Flax's. Arguments, output and exit status are as under `python`.
"""

import argparse

from compat._tools.running import program
from compat._tools.running.mode_flags import FLAGS, make_default
from compat._tools.running.patching import NNX, after_import
from compat._tools.running.stand_ins import replace_in_flax

HELP = "run a program with compat's transforms in place of Flax's"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [--mode {'|'.join(FLAGS)}] {program.USAGE}"
    default = "default: what COMPAT_GRAPH_MODE and COMPAT_GRAPH_UPDATES say, or else legacy"
    parser.add_argument("--mode", choices=FLAGS, help=default)
    program.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    target = program.UserProgram.from_arguments(args)
    target.prepare()
    if args.mode:
        make_default(args.mode)
    after_import(NNX, replace_in_flax)
    return target.run()
