"""The C extension, if it was built and is wanted. This module imports no JAX."""

import contextlib
import os
from typing import TYPE_CHECKING

IS_REFUSED = os.environ.get("COMPAT_PURE_PYTHON", "").lower() not in ("", "0", "false", "no", "off")
IS_IN_USE = False

if TYPE_CHECKING or not IS_REFUSED:
    with contextlib.suppress(ImportError):
        from compat_engine.plan import _native as extension

        IS_IN_USE = True

__all__ = ["IS_IN_USE", "describe", "extension"]


def describe() -> str:
    if IS_IN_USE:
        return "C extension"
    return f"pure Python: {'COMPAT_PURE_PYTHON is set' if IS_REFUSED else 'no extension was built'}"
