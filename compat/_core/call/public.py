"""What every public function passes through: tools hear of it, and its errors hide our frames."""

import enum
import functools
import sys
from typing import cast

from compat._core import own_code
from compat._core.call import observer
from compat._core.function import F
from compat_engine.adapters import jax_adapter

for _folder in own_code.FOLDERS:
    jax_adapter.hide_from_jax(str(_folder))


def drop_our_frames(error: BaseException) -> None:
    first = last = error.__traceback__
    if first is None or last is None or not jax_adapter.filters_tracebacks():
        return
    while (following := last.tb_next) is not None:
        if own_code.is_our_file(following.tb_frame.f_code.co_filename):
            last.tb_next = following.tb_next
        else:
            last = following
    error.__traceback__ = first.tb_next  # Python 3.10 still shows the first one


def user_facing(function: F) -> F:
    """Errors leave without our frames, unless JAX_TRACEBACK_FILTERING is off."""

    @functools.wraps(function)
    def entry(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except Exception as error:
            drop_our_frames(error)
            raise

    return cast(F, entry)


class Omitted(enum.Enum):
    """The default of a parameter for which None means something."""

    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "<omitted>"


def public(function: F) -> F:
    """Makes it `compat.NAME`: an observer hears of its calls, and its errors hide our frames."""
    name = function.__name__

    @user_facing
    @functools.wraps(function)
    def announced(*args: object, **kwargs: object) -> object:
        if observer.active is None:
            return function(*args, **kwargs)
        # Frame 1 is that of `user_facing`.
        return observer.active.calling(name, function, sys._getframe(2))(*args, **kwargs)

    announced.__module__ = "compat"
    return cast(F, announced)
