"""`TreeState`: what stands for a module in a prefix that was built in graph mode."""

from collections.abc import Callable, Iterable, Mapping

from compat_engine.errors import PrefixError
from compat_engine.objects.layout import Flat
from compat_engine.objects.paths import Path, state_paths
from compat_engine.objects.rebuild import rebuild_around
from compat_engine.prefixes.specs import Prefix, Rule, Spec


class TreeState(Rule):
    """The axes or shardings of one module or Variable, by state path.

    Get one from `compat.prefix`, and pass it in `in_axes`, `in_shardings` and the like.

    Args:
        prefixes: The axis or sharding for each state path. It is kept as the attribute `prefixes`.
        fallback: The rule for any other path, such as that of a Variable that is added later.

    Modes:
        `compat.prefix` gives one only in the graph modes, but every mode takes it.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> axes = compat.prefix(layer, {nnx.PathContains("kernel"): 1, ...: 0}, graph=True)
        >>> isinstance(axes, compat.TreeState), axes.prefixes
        (True, {('bias',): 0, ('kernel',): 1})
    """

    def __init__(self, prefixes: Mapping[Path, Spec], fallback: Rule) -> None:
        self.prefixes, self._fallback = dict(prefixes), fallback

    def is_stable(self, path: Path) -> bool:
        return path in self.prefixes or self._fallback.is_stable(path)

    def choose(self, path: Path, state: object) -> Spec:
        if path in self.prefixes:
            return self.prefixes[path]
        return self._fallback.choose(path, state)

    def choices(self) -> Iterable[Spec]:
        return [*self.prefixes.values(), *self._fallback.choices()]

    def __repr__(self) -> str:
        items = (f"{'.'.join(map(str, path))}={value!r}" for path, value in self.prefixes.items())
        return f"TreeState({', '.join(items)})"


def build(flat: Flat, chosen: Mapping[int, Spec], rule_below: Callable[[int], Rule]) -> object:
    """A copy of the plain containers, with a `TreeState` in place of each module and Variable."""
    layout, given = flat.layout, dict(chosen)
    for index in layout.outermost_nodes(layout.roots[0]):
        table = {path: chosen[state] for state, path in state_paths(layout, index).items()}
        given[index] = TreeState(table, rule_below(index))
    return layout.value(layout.roots[0], rebuild_around(flat, given))


def refuse_modules(prefix: Prefix) -> None:
    if prefix.foreign_modules:
        raise PrefixError(
            f"`{prefix.option}` holds a {prefix.foreign_modules[0]}. Graph nodes are not allowed "
            "as prefixes in graph mode: build it with `compat.prefix(module, {filter: prefix})`."
        )
