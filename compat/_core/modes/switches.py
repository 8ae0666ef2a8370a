"""The two switches that choose the mode. This module imports no JAX."""

import os
from contextvars import ContextVar
from typing import ClassVar, cast

from compat._core.function import F
from compat._core.modes.scoped import setting
from compat_engine.errors import ArgumentError

_WORDS = dict.fromkeys(("1", "true", "yes", "on", ""), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} takes True or False, not {value!r}.")


class _Switch:
    _variable: ClassVar[ContextVar[bool | None]]
    _environment_name: ClassVar[str]

    def __init__(self, value: bool, /) -> None:
        require_bool(f"`{type(self).__name__}`", value)
        self._value = value
        # It takes effect at once, as a statement. A block or a decorator takes that over.
        self._previous = [self._variable.get()]
        self._is_statement = True
        self._variable.set(value)

    @classmethod
    def _read(cls) -> bool | str | None:
        """The context's value, or else the environment's word."""
        value = cls._variable.get()
        return os.environ.get(cls._environment_name) if value is None else value

    @classmethod
    def current_value(cls) -> bool:
        """The context's value, or else the environment's, or else True."""
        reading = cls._read()
        if not isinstance(reading, str):
            return reading is not False
        value = _WORDS.get(reading.strip().lower())
        if value is None:
            raise ArgumentError(f"{cls._environment_name} must be true or false, not {reading!r}.")
        return value

    @classmethod
    def is_set(cls) -> bool:
        return cls._read() is not None

    def __enter__(self) -> None:
        if not self._is_statement:
            self._previous.append(self._variable.get())
        self._is_statement = False
        self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.set(self._previous.pop())

    def __call__(self, function: F) -> F:
        if self._is_statement:
            self._is_statement = False
            self.__exit__()
        return cast(F, setting(self._variable, self._value, function))


class set_graph_mode(_Switch):
    """Choose between the graph modes and tree mode, as a statement, a `with` block or a decorator.

    A statement holds until the next one, and the other two forms restore the old value. It sets a
    context variable, which a new asyncio task inherits. Where none is set, the environment variable
    `COMPAT_GRAPH_MODE` decides. `set_graph_mode.current_value()` tells the value in force. A
    transform reads it at each call, unless it was given `graph=`.

    Args:
        value: True, the default, for the graph modes, in which objects may be shared.
            `set_graph_updates` chooses between those two. False for tree mode, in which a model is
            a plain pytree. See docs/modes.md.

    Example:
        >>> layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> with compat.set_graph_mode(True):
        ...     list(compat.state({"encoder": layer, "decoder": layer}))
        ['decoder']
        >>> with compat.set_graph_mode(False):
        ...     try:
        ...         compat.state({"encoder": layer, "decoder": layer})
        ...     except compat.AliasError:
        ...         print("the layer is shared")
        the layer is shared
    """

    _variable = ContextVar("graph_mode", default=None)
    _environment_name = "COMPAT_GRAPH_MODE"


class set_graph_updates(_Switch):
    """Choose between legacy and shared mode, as a statement, a `with` block or a decorator.

    A statement holds until the next one, and the other two forms restore the old value. It sets a
    context variable, which a new asyncio task inherits. Where none is set, the environment variable
    `COMPAT_GRAPH_UPDATES` decides. `set_graph_updates.current_value()` tells the value in force. A
    transform reads it at each call, unless it was given `graph_updates=`. Tree mode ignores it.

    Args:
        value: True, the default, for legacy mode, in which a transformed function may change the
            structure of its arguments. False for shared mode, which has the rules of tree mode but
            lets objects be shared. The forms of gradients, backward rules and `split_rngs` differ
            too. See docs/modes.md.

    Example:
        >>> layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> gradient = compat.grad(lambda layer: layer.bias[...].sum(), graph=True)
        >>> for value in (True, False):
        ...     with compat.set_graph_updates(value):
        ...         print(type(gradient(layer)).__name__)
        State
        Linear
    """

    _variable = ContextVar("graph_updates", default=None)
    _environment_name = "COMPAT_GRAPH_UPDATES"


_graph, _GRAPH_NAME = set_graph_mode._variable.get, set_graph_mode._environment_name
_updates, _UPDATES_NAME = set_graph_updates._variable.get, set_graph_updates._environment_name
_GRAPH_KEY, _UPDATES_KEY = (
    name.encode() if os.supports_bytes_environ else name for name in (_GRAPH_NAME, _UPDATES_NAME)
)


def readings() -> tuple[object, ...]:
    """All that the two `current_value`s depend on. Written out, since every call comes here."""
    # `os.environ.get` raises twice inside for a name that is not set.
    if (stored := getattr(os.environ, "_data", None)) is None:  # a test has replaced it
        return _graph(), _updates(), os.environ.get(_GRAPH_NAME), os.environ.get(_UPDATES_NAME)
    return _graph(), _updates(), stored.get(_GRAPH_KEY), stored.get(_UPDATES_KEY)
