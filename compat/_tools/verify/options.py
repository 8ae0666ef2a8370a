"""What the command line says. This module imports no JAX."""

import argparse
from typing import NamedTuple

from compat._tools.findings.report import ModeName
from compat._tools.running import program
from compat._tools.running.mode_flags import FLAGS

RTOL, ATOL = 1e-4, 1e-6


class Tolerance(NamedTuple):
    rtol: float
    atol: float


class Run(NamedTuple):
    program: program.UserProgram
    mode: ModeName | None
    calls: int | None

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Run":
        return cls(program.UserProgram.from_arguments(args), args.mode, args.calls)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"takes a whole number from 1 up, not {text!r}")
    return int(text)


def add_calls(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--calls", metavar="N", type=_count, help="stop the program after N transformed calls")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_calls(parser)
    add("--mode", choices=FLAGS, help="for the program's calls of compat; Flax's have their own")
    program.add_arguments(parser)
