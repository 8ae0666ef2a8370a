"""The rules that choose a prefix by Flax's filters."""

from collections.abc import Iterable
from typing import Any

from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import PrefixError
from compat_engine.objects.paths import Path
from compat_engine.prefixes.specs import Rule, Spec

Filter = Any
"""What Flax takes as a filter: a type, a tag, a function, `...` or a tuple of these."""


class FirstMatch(Rule):
    """The prefix of the first filter that matches."""

    def __init__(self, pairs: Iterable[tuple[Filter, Spec]]) -> None:
        pairs = list(pairs)
        self.filters = [pair[0] for pair in pairs]
        self.pairs = [(flax_adapter.to_predicate(test), value) for test, value in pairs]
        # A function of the user's may look at shapes or values.
        self._stable = all(flax_adapter.is_flax_filter(test) for test, _ in self.pairs)

    def is_stable(self, path: Path) -> bool:
        return self._stable

    def choose(self, path: Path, state: object) -> Spec:
        for test, value in self.pairs:
            if test(path, state):
                return value
        raise PrefixError(f"none of {self.filters} matches. Add a last filter `...` for the rest.")

    def choices(self) -> Iterable[Spec]:
        return [value for _, value in self.pairs]


class Differentiated(Rule):
    """The state that a filter matches, and every plain array."""

    def __init__(self, test: Filter, restarts: bool, is_by_class: bool = False) -> None:
        """`is_by_class` vouches that a function looks only at the path and the class."""
        self._test, self.restarts = flax_adapter.to_predicate(test), restarts
        self._stable = is_by_class or flax_adapter.is_flax_filter(self._test)
        if is_by_class or isinstance(test, type):  # any other filter can be changed
            self.key = test, restarts

    def is_stable(self, path: Path) -> bool:
        return self._stable

    def choose(self, path: Path, state: object) -> bool:
        return bool(self._test(path, state))

    def choose_plain(self, path: Path, leaf: object) -> bool:
        return True
