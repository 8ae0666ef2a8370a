"""The `compat` command."""

import argparse
import re
import sys
from collections.abc import Sequence

import compat
from compat._tools.cli import audit, migrate, record, run, upgrade, verify
from compat._tools.errors import ToolError
from compat._tools.output import fail, writing_to
from compat_engine.plan import native

COMMANDS = {
    "upgrade": upgrade,
    "run": run,
    "record": record,
    "audit": audit,
    "migrate": migrate,
    "verify": verify,
}
EXIT_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compat", description="Move Flax NNX programs from graph mode to tree mode."
    )
    parser.add_argument(
        "--version", action="version", version=f"compat {compat.__version__} ({native.describe()})"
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


def _parse(words: list[str]) -> argparse.Namespace:
    """Python also takes `-mpytest`, after which argparse would go on reading our options."""
    parser = build_parser()
    at = next((at for at, word in enumerate(words) if re.match(r"-m\w", word)), None)
    if at and words[0] in COMMANDS.keys() - {"migrate"}:
        before = parser.parse_args(words[:at])
        if before.module is None and not before.script:
            words = [*words[:at], "-m", words[at][2:], *words[at + 1 :]]
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    try:
        if sys.stdout is None:
            raise ToolError("the output is closed; send it to a file or to /dev/null")
        with writing_to(sys.stdout):  # for `--help`
            args = _parse(list(sys.argv[1:] if argv is None else argv))
        status: int = COMMANDS[args.command].run(args)
    except ToolError as error:
        return fail(error)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    return status
