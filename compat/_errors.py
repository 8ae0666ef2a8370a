"""The errors, for `__init__.pyi`, which can name only modules of this package."""

from compat_engine.errors import *  # noqa: F403
