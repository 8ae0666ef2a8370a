"""The type of a user's function. The command line needs it without JAX."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
"""For a decorator that keeps the type of the function."""
