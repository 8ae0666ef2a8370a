"""Rewrite Flax NNX code to use compat, so that it runs on the newest Flax and in tree mode.

Without --audit, only what the source proves safe is rewritten. What is left is printed as
FILE:LINE: CODE, with the manual fix: first what will fail, then what changes numbers, then advice.
A `# compat: ignore` comment skips its line.

Folders are searched for the .py and .ipynb files that git does not ignore. A file with more than
a million characters of code, or nested more than 200 levels deep, is named and left alone.

Exit status: 0 nothing to change, 1 changed or would change, 2 error.
"""

import argparse
from pathlib import Path

from compat._tools.findings.codes import Code, parse_codes

HELP = "rewrite Flax NNX code to use compat"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="+", type=Path, help="Python files, notebooks or folders")
    add("--audit", metavar="FILE", type=Path, help="the JSON from `compat audit --output`")
    add("--from-flax", metavar="VERSION", help="the Flax that the code runs on, such as 0.10.7")
    add("--unfold", action="store_true", help="print each piece of advice in full")
    add("--check", action="store_true", help="write nothing; name the files that would change")
    add("--diff", action="store_true", help="write nothing; print the changes as a diff")
    codes = "comma-separated codes, prefixes of codes, or names"
    add("--select", metavar="CODES", action="append", help=f"use only these rules: {codes}")
    add("--ignore", metavar="CODES", action="append", help="do not use these rules")
    parser.epilog = "codes:\n" + "\n".join(f"  {code.id}  {code.slug}" for code in Code)


def run(args: argparse.Namespace) -> int:
    from compat._tools.migrate.runner import Options, migrate

    selected = parse_codes(",".join(args.select)) if args.select else frozenset(Code)
    ignored = parse_codes(",".join(args.ignore)) if args.ignore else frozenset()
    options = Options(
        audit=args.audit,
        from_flax=args.from_flax,
        codes=selected - ignored,
        writes=not (args.check or args.diff),
        diff=args.diff,
        fold=not args.unfold,
    )
    return migrate(args.paths, options)
