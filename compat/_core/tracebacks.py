"""Keeping this library's frames out of the user's tracebacks."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import graph_mode
import tree_mode
from tree_mode import jax_adapter

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGES = (Path(__file__).parents[1], *(Path(m.__path__[0]) for m in (graph_mode, tree_mode)))
_FOLDERS = tuple(f"{package}{os.sep}" for package in _PACKAGES)
for _folder in _FOLDERS:
    jax_adapter.hide_from_jax(_folder.rstrip(os.sep))


def is_ours(filename: str) -> bool:
    return filename.startswith(_FOLDERS)


def _drop_our_frames(error: BaseException) -> None:
    first = last = error.__traceback__
    if first is None or last is None or not jax_adapter.filters_tracebacks():
        return
    while (following := last.tb_next) is not None:
        if is_ours(following.tb_frame.f_code.co_filename):
            last.tb_next = following.tb_next
        else:
            last = following
    error.__traceback__ = first.tb_next  # Python 3.10 still shows the first one


def user_facing(function: F) -> F:
    """Errors leave without our frames, unless JAX_TRACEBACK_FILTERING is off."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _drop_our_frames(error)
            raise

    return cast(F, entry)
