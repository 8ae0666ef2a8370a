"""The type of a user's function. The command line needs it without JAX."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
