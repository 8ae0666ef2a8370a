"""Rewrite Flax NNX code to use compat, so that it runs on the newest Flax and in tree mode.

Without --audit, only what the source proves safe is rewritten. What is left is printed as
FILE:LINE: CODE, with the manual fix. A `# compat: ignore` comment skips its line.

Folders are searched for .py and .ipynb files, honouring .gitignore. A file with more than a
million characters of code, or nested more than 200 levels deep, is named and left alone.

Exit status: 0 nothing to change, 1 changed or would change, 2 error.
"""

import argparse
from pathlib import Path

from compat._tools.codes import Code, parse_codes

HELP = "rewrite Flax NNX code to use compat"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="+", type=Path, help="Python files, notebooks or folders")
    add("--audit", metavar="FILE", type=Path, help="the JSON from `compat audit --output`")
    add("--check", action="store_true", help="write nothing; name the files that would change")
    add("--diff", action="store_true", help="write nothing; print the changes as a diff")
    codes = "comma-separated codes, prefixes of codes, or names"
    add("--select", metavar="CODES", action="append", help=f"use only these rules: {codes}")
    add("--ignore", metavar="CODES", action="append", help="do not use these rules")
    parser.epilog = "codes:\n" + "\n".join(f"  {code.id}  {code.slug}" for code in Code)


def run(args: argparse.Namespace) -> int:
    from compat._tools.migrate.runner import migrate

    selected = parse_codes(",".join(args.select)) if args.select else frozenset(Code)
    ignored = parse_codes(",".join(args.ignore)) if args.ignore else frozenset()
    return migrate(
        args.paths, args.audit, codes=selected - ignored, check=args.check, diff=args.diff
    )
