"""Run a script or a module in this process, as `python` would."""

import argparse
import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import select
import sys
import traceback
import types
import zipfile
from dataclasses import dataclass
from pathlib import Path

import compat
from compat._core import own_code
from compat._tools.errors import ToolError
from compat._tools.output import discard
from compat_engine.adapters.versions import require_supported_versions
from compat_engine.errors import VersionError

USAGE = "(SCRIPT | -m MODULE) [ARGS...]"
_RUNNERS = (__name__, "runpy", "importlib._bootstrap", "importlib._bootstrap_external")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the program and its arguments")


@dataclass(frozen=True)
class UserProgram:
    target: str
    arguments: list[str]
    is_module: bool

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "UserProgram":
        words = [*(args.module or ()), *args.script]
        words = words[1:] if words[:1] == ["--"] else words
        if not words:
            raise ToolError(f"name the program to run: {USAGE}")
        return cls(words[0], words[1:], args.module is not None)

    @property
    def command(self) -> list[str]:
        return [*["-m"] * self.is_module, self.target, *self.arguments]

    def prepare(self) -> None:
        """Set `sys.argv` and `sys.path`. Raises ToolError if there is no such program."""
        sys.argv = [self.target, *self.arguments]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = str(Path.cwd() if self.is_module else Path(self.target).resolve().parent)
        # pytest warns about a plugin's package that was imported before it, unless it says this.
        for ours in filter(None, map(sys.modules.get, own_code.PACKAGES)):
            ours.__doc__ = f"{ours.__doc__}\nPYTEST_DONT_REWRITE"
        own = importlib.machinery.PathFinder.find_spec("compat", sys.path[:1])
        if own and own.origin and not os.path.samefile(own.origin, compat.__file__):
            raise ToolError(
                f"{own.origin} has the name of nnx-compat's `compat` package, so the program "
                "could not import it. Rename that module, or move it into a package."
            )
        if self.is_module:
            package = self.target.partition(".")[0]
            if not package or importlib.util.find_spec(package) is None:
                raise ToolError(f"no module named {self.target!r}")
        else:
            self.require_script()

    def require_script(self) -> None:
        if not os.access(self.target, os.R_OK):
            cause = "permission denied" if os.path.exists(self.target) else "no such file"
            raise ToolError(f"cannot open {self.target}: {cause}")
        if self.target.lower().endswith(".ipynb"):  # Its JSON may even be valid Python.
            raise ToolError(f"{self.target} is a notebook: export it to a script, and run that")

    def run(self) -> int:
        """Returns the exit status. A failure is printed as Python prints it."""
        try:
            self._execute()
        except SystemExit as stop:
            if stop.code is None or isinstance(stop.code, int):
                return stop.code or 0
            print(stop.code, file=sys.stderr)
            return 1
        except BaseException as error:
            if isinstance(error, BrokenPipeError) and _has_no_reader(1):  # as after `| head`
                discard(1)
                return 1
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals.get("__name__") in _RUNNERS:
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            _explain_if_flax_is_unusable(error)
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return 0

    def _execute(self) -> None:
        if self.is_module:
            runpy.run_module(self.target, run_name="__main__", alter_sys=True)
        elif os.path.isdir(self.target) or zipfile.is_zipfile(self.target):
            runpy.run_path(os.path.abspath(self.target), run_name="__main__")
        else:
            # `runpy` would leave `__file__` relative, and take `__main__` away before `atexit`.
            path = os.path.abspath(self.target)
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
            exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _has_no_reader(descriptor: int) -> bool:
    if sys.platform == "win32":  # It has no `poll`.
        return False
    poll = select.poll()
    poll.register(descriptor, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


def _explain_if_flax_is_unusable(error: BaseException) -> None:
    """A program that imports Flax itself meets a bad pair of releases before we can check it."""
    frames = traceback.walk_tb(error.__traceback__)
    if any(str(frame.f_globals.get("__name__")).partition(".")[0] == "flax" for frame, _ in frames):
        try:
            require_supported_versions()
        except VersionError as cause:
            print(f"compat.VersionError: {cause}", file=sys.stderr)
