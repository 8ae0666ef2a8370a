"""`TreeState`: what stands for a module in a prefix that was built in graph mode."""

from collections.abc import Iterable, Mapping
from typing import Any

from tree_mode.paths import Path
from tree_mode.prefixes import Rule


class TreeState(Rule):
    """The prefixes of one module or Variable, by state path. Made by `compat.prefix`."""

    def __init__(self, prefixes: Mapping[Path, Any], fallback: Rule) -> None:
        self.prefixes, self._fallback = dict(prefixes), fallback

    def is_stable(self, path: Path) -> bool:
        return path in self.prefixes or self._fallback.is_stable(path)

    def choose(self, path: Path, state: Any) -> Any:
        if path in self.prefixes:
            return self.prefixes[path]
        return self._fallback.choose(path, state)

    def choices(self) -> Iterable[Any]:
        return [*self.prefixes.values(), *self._fallback.choices()]

    def __repr__(self) -> str:
        items = (f"{'.'.join(map(str, path))}={value!r}" for path, value in self.prefixes.items())
        return f"TreeState({', '.join(items)})"
