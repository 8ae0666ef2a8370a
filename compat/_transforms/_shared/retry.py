"""Starting a JAX transform over, when its trace shows that a guess about the outputs was wrong."""

from collections.abc import Callable
from typing import TypeVar

Guess = TypeVar("Guess")
T = TypeVar("T")


class Retry(Exception):
    """Raised inside the trace, with a better guess."""


def settle(attempt: Callable[[Guess], T], guess: Guess) -> T:
    """The user's function does not run again if it is `Body.traced_once`."""
    while True:
        try:
            return attempt(guess)
        except Retry as retry:
            guess = retry.args[0]
