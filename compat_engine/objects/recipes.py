"""How a wrapper of a function was made, so that two which were made alike can be told to be so."""

from collections.abc import Hashable
from typing import Any

from compat_engine.objects import statics


class Recipe:
    """Stands for a wrapper in a treedef. Equal ones behave alike, so either can serve for both.

    The wrappers themselves stay unequal: a new one is how a user gets a new trace from JAX.
    """

    def __init__(self, function: Any, inner: "Recipe | None" = None, how: Hashable = None) -> None:
        self.function, self._inner, self._how = function, inner, how

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recipe):
            return NotImplemented
        if self.function is other.function:
            return True
        own, others = ((r._how, r._inner, r._attributes()) for r in (self, other))
        return self._inner is not None and own == others

    def _attributes(self) -> Hashable:
        """Those that the user has set on the wrapper."""
        wrapped = self._inner and self._inner.function
        found = getattr(self.function, "__dict__", {}).items()
        return statics.fingerprint({k: v for k, v in found if k[0] != "_" and v is not wrapped})

    def __hash__(self) -> int:
        return hash(self._inner or id(self.function))

    def __repr__(self) -> str:
        return repr(self.function)


def recipe_of(function: object) -> Recipe:
    """Without one of its own, a function equals only itself. `functools.wraps` copies another's."""
    found = getattr(function, "_recipe", None)
    return found if isinstance(found, Recipe) and found.function is function else Recipe(function)


def note_wrapper(wrapper: Any, function: object, *how: object) -> None:
    """`how` is all else that decides what the wrapper does."""
    wrapper._recipe = Recipe(wrapper, recipe_of(function), statics.fingerprint(how))
