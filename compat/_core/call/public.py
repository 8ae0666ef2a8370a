"""What every public function passes through."""

import enum
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from compat._core.call import observer
from compat._core.call.tracebacks import user_facing

F = TypeVar("F", bound=Callable[..., Any])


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
    def announced(*args: Any, **kwargs: Any) -> Any:
        if observer.active is None:
            return function(*args, **kwargs)
        # Frame 1 is that of `user_facing`.
        return observer.active.calling(name, function, sys._getframe(2))(*args, **kwargs)

    announced.__module__ = "compat"
    return cast(F, announced)
