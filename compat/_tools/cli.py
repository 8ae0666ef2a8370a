"""The `compat` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from compat._tools.commands import audit, migrate, run
from compat._tools.errors import EXIT_ERROR, ToolError

COMMANDS = {"run": run, "audit": audit, "migrate": migrate}
EXIT_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compat", description="Move Flax NNX programs from graph mode to tree mode."
    )
    parser.add_argument(
        "--version", action="version", version=f"compat {metadata.version('nnx-compat')}"
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            allow_abbrev=False,
            help=command.HELP,
            description=command.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    args = build_parser().parse_args(argv)
    try:
        status: int = COMMANDS[args.command].run(args)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return status
