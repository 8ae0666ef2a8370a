"""Run a program, and name the first number that differs from what `compat record` saw.

The verdict follows the program's own output. With --format json that output goes to stderr.

Exit status: 0 the same up to rounding, 1 different, 2 it cannot tell, the tool or the program
failed, or there was nothing to compare.
"""

import argparse
import math
import sys
from pathlib import Path

from compat._tools.output import say
from compat._tools.running import program
from compat._tools.verify import options
from compat._tools.verify.options import ATOL, RTOL, Tolerance

HELP = "run a program and compare its numbers with a recording"


def _tolerance(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"takes a number from 0 up, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s --against FILE [OPTIONS] {program.USAGE}"
    add = parser.add_argument
    add("--against", metavar="FILE", type=Path, required=True, help="from `compat record`")
    add("--rtol", type=_tolerance, help="of an array's norm; default: the measured rounding")
    add("--atol", type=_tolerance, help="of its typical element")
    add("--format", choices=("text", "json"), default="text", help="default: text")
    options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from compat._tools.verify.comparing import rendering
    from compat._tools.verify.runner import verify

    tolerance = None
    if args.rtol is not None or args.atol is not None:
        rtol, atol = (
            RTOL if args.rtol is None else args.rtol,
            ATOL if args.atol is None else args.atol,
        )
        tolerance = Tolerance(rtol, atol)
    is_json = args.format == "json"
    render = rendering.to_json if is_json else rendering.to_text
    return verify(
        options.Run.from_arguments(args),
        args.against,
        tolerance,
        lambda verdict: say(render(verdict), sys.stdout),
        hide_output=is_json,
    )
