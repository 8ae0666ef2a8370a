"""The errors under their first address. `compat.AliasError` and so on are the same classes."""

from compat_engine.errors import *  # noqa: F403
