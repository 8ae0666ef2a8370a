"""Verify one version of the files against a recording, and word the failure if there is one."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from compat._tools.findings.report import ModeName
from compat._tools.upgrade.runs.launching import Printed, Ran, Runs
from compat._tools.verify.comparing import rendering
from compat._tools.verify.comparing.verdict import Verdict


class Failed(Exception):
    def __init__(self, reason: str, details: str = "", *, is_sure: bool = True) -> None:
        self.reason, self.details, self.is_sure = reason, details, is_sure


class Check(NamedTuple):
    mode: ModeName
    python: str | None = None
    """Of another environment."""

    def __str__(self) -> str:
        return f"in {self.mode} mode" + f" with {self.python}" * bool(self.python)

    def crash(self, ran: Ran) -> Failed:
        return Failed(f"{self}, the program failed: {ran.cause}", ran.last_lines)


TREE, LEGACY = Check("tree"), Check("legacy")
"""The goal, and the default in which the program may go on running."""


class Passed(NamedTuple):
    verdict: Verdict
    printed: Printed


def record(runs: Runs, what: str, contents: Mapping[str, bytes], check: Check) -> Ran:
    """Raises Failed."""
    python = check.python or sys.executable
    ran = runs.run(f"recording {what} {check}", "record", contents, mode=check.mode, python=python)
    if ran.status:
        raise check.crash(ran)
    return ran


def verify(
    runs: Runs, what: str, contents: Mapping[str, bytes], check: Check, against: Ran
) -> Passed:
    """Raises Failed."""
    title, python = f"verifying {what} {check}", check.python or sys.executable
    ran = runs.run(title, "verify", contents, mode=check.mode, python=python, against=against)
    if not ran.result.exists():
        raise check.crash(ran)
    verdict = msgspec.json.decode(ran.result.read_bytes(), type=Verdict)
    if ran.status and verdict.outcome in ("different", "unknown"):
        reason, is_sure = f"{check}, {_difference(verdict)}", verdict.outcome == "different"
        raise Failed(reason, rendering.to_text(verdict), is_sure=is_sure)
    if ran.status:
        raise check.crash(ran)
    for name in ran.unloaded(contents):
        raise Failed(f"{name} is not imported in the usual way, so no change to it can be tried")
    return Passed(verdict, ran.printed)


def _difference(verdict: Verdict) -> str:
    if not (found := verdict.difference):
        return "rounding hid whether the numbers are the same"
    what = found.subject if found.call is None else f"call {found.number} of {found.subject}"
    return f"{what} differed: {found.message}" + "".join(f" ({it.path})" for it in found.leaves[:1])
