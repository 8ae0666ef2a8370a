"""Report once, however the program ends. `os._exit` and `os.exec*` do not come back to us."""

import os
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from compat._tools.errors import EXIT_ERROR, ToolError
from compat._tools.output import fail


class Ending:
    """`conclude` takes how the program failed, if it did, and gives the tool's exit status."""

    def __init__(self, conclude: Callable[[str | None], int]) -> None:
        self._conclude = conclude
        self._process = os.getpid()
        self._exit = os._exit
        self._lock = threading.RLock()  # Any thread may exit.
        self._status: int | None = None

    def after(self, status: int) -> int:
        """The status to exit with, now that the program has ended with this one."""
        if os.getpid() != self._process:  # a fork of the program
            return status
        return self._end(f"the program exited with status {status}" if status else None)

    def catch_exit(self) -> None:
        """For good, since an `atexit` handler could still replace the tool's status."""

        def _exit(status: int) -> NoReturn:
            self._exit(self.after(status) or status)

        os._exit = _exit

    def refuse_exec(self) -> None:
        """The new program would not be watched, and its status would pass for the tool's."""

        def guard(original: Callable[..., Any]) -> Callable[..., Any]:
            def execute(*args: Any, **kwargs: Any) -> Any:
                if os.getpid() == self._process and (
                    status := self._end("the program called os.exec, which this tool cannot follow")
                ):
                    self._exit(status)
                return original(*args, **kwargs)

            return execute

        for name in ("execv", "execve"):  # The rest of the family calls these.
            setattr(os, name, guard(getattr(os, name)))

    def _end(self, failure: str | None) -> int:
        with self._lock:
            if self._status is None:
                self._status = EXIT_ERROR
                # Nothing may be raised into the program, which could catch it and go on.
                try:
                    self._status = self._conclude(failure)
                except ToolError as error:
                    fail(error)
                except Exception:
                    traceback.print_exc()
            return self._status
