"""Which code is the user's, and where in it a frame stands."""

import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from compat._core import own_code
from compat._tools.running.stand_ins import is_internal

_PYTHONS = [Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
_FOREIGN = [folder.resolve() for folder in (*own_code.FOLDERS, *_PYTHONS)]


class Spot(NamedTuple):
    """The expression that a frame is evaluating."""

    path: str
    line: int
    end: tuple[int, int] | None
    """The line and the UTF-8 offset at which it ends. Python 3.10 does not say."""


@functools.cache
def is_users(filename: str) -> bool:
    """A Python file that is not installed, and is no part of Python or of this library."""
    if "site-packages" in filename.split(os.sep):  # most are, and the rest of this is slow
        return False
    path = Path(filename).resolve()
    return (
        os.path.isfile(path)
        and path.suffix not in (".pyc", ".so", ".pyd")
        and {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        and not any(map(path.is_relative_to, _FOREIGN))
    )


def spot_of(frame: FrameType | None) -> Spot | None:
    """None outside the user's code."""
    if frame is None or not is_users(frame.f_code.co_filename):
        return None
    return _spot(frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _spot(code: CodeType, filename: str, instruction: int, line: int) -> Spot:
    end = None
    if positions := getattr(code, "co_positions", None):
        _, end_line, _, offset = next(itertools.islice(positions(), instruction // 2, None))
        end = None if offset is None else (end_line, offset)
    return Spot(os.path.realpath(filename), line, end)


def outside_flax(frame: FrameType | None) -> FrameType | None:
    while frame and is_internal(frame):
        frame = frame.f_back
    return frame


def nearest_spot(frame: FrameType | None) -> Spot | None:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return spot_of(frame)


def callers(frame: FrameType | None) -> Iterator[str]:
    """The modules whose code runs between this frame and the user's."""
    while frame and not is_users(frame.f_code.co_filename):
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def loaded_files() -> set[str]:
    """The user's files among the imported modules."""
    modules = (m for m in list(sys.modules.values()) if isinstance(m, type(sys)))
    # Not `getattr`, which would set off the modules that load lazily.
    names = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return {os.path.realpath(name) for name in names if isinstance(name, str) and is_users(name)}
