"""Whose code a module is. Whatever is not known to be a library's counts as the user's."""

import enum
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace

from compat._core import own_code


class Origin(enum.Enum):
    USER = enum.auto()
    """What it reads from outside is followed."""
    NNX = enum.auto()
    """Its calls show which modules and Variables are used."""
    DEBUGGER = enum.auto()
    LIBRARY = enum.auto()
    """Trusted to depend on its arguments alone."""


_JAX_STACK = "chex flax jax jaxlib ml_dtypes numpy opt_einsum optax orbax scipy treescope"
_TOOLS = "_pytest absl coverage execnet lazy_loader pluggy pytest rich typing_extensions xdist"
_STATELESS_STDLIB = "abc contextlib enum functools inspect logging operator re typing warnings"
_LIBRARIES = frozenset({*own_code.PACKAGES, *_JAX_STACK.split(), *_TOOLS.split()})
_OPAQUE = _LIBRARIES - {"scipy"} | set(_STATELESS_STDLIB.split())
_NNX = ("flax.nnx.", "compat._shims.")

_STDLIB_FOLDER = sysconfig.get_path("stdlib")


def _is_stdlib(package: str) -> bool:
    """A user's file may have the name of a standard module."""
    if package not in sys.stdlib_module_names:
        return package.startswith("namedtuple_")  # the globals of a named tuple's `__new__`
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(_STDLIB_FOLDER) or not file.endswith(".py")


class _Origins(dict[object, Origin]):
    def __missing__(self, module: object) -> Origin:
        package = str(module).partition(".")[0]
        if str(module).startswith(_NNX):
            origin = Origin.NNX
        elif package in _LIBRARIES or _is_stdlib(package):
            origin = Origin.DEBUGGER if package == "bdb" else Origin.LIBRARY
        else:
            origin = Origin.USER
        return self.setdefault(module, origin)


ORIGINS = _Origins()
"""By a module's `__name__`. A dict, since it is asked at every call in a trace."""

_IS_HEAP_TYPE = 1 << 9


def is_users_code(namespace: Mapping[str, object]) -> bool:
    """By the globals of a function or a frame."""
    return ORIGINS[namespace.get("__name__")] is Origin.USER


def is_users_class(cls: type) -> bool:
    if cls.__module__ == "builtins":  # also a class that `exec` made in an empty namespace
        return bool(cls.__flags__ & _IS_HEAP_TYPE)
    return ORIGINS[cls.__module__] is Origin.USER


def has_library_methods(cls: type) -> bool:
    """Those may read any attribute of an instance, and are not heard."""
    bases = (base for base in cls.__mro__[:-1] if base.__module__ not in ("abc", "typing"))
    return cls not in (SimpleNamespace, Namespace) and not all(map(is_users_class, bases))


def hides_its_state(cls: type) -> bool:
    """Whether instances keep only settings and caches, like a mesh, a logger or a `jax.jit`."""
    return str(cls.__module__).partition(".")[0] in _OPAQUE
