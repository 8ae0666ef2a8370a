"""`prefix`: axes or shardings for the parts of a module, in a form that every mode takes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from compat._core.modes import Flags
from compat._core.tracebacks import user_facing
from tree_mode import kinds
from tree_mode.errors import PrefixError
from tree_mode.paths import Path, state_paths
from tree_mode.prefixes import FirstMatch, Rule
from tree_mode.walk import walk


class _Function(Rule):
    def __init__(self, function: Callable[[Path, Any], Any]) -> None:
        self._function = function

    def choose(self, path: Path, state: Any) -> Any:
        return self._function(path, state)


class _Below(Rule):
    """A rule for a whole object, applied to one part of it."""

    def __init__(self, rule: Rule, base: Path) -> None:
        self._rule, self._base = rule, base

    def choose(self, path: Path, state: Any) -> Any:
        return self._rule.choose(self._base + path, state)

    def is_stable(self, path: Path) -> bool:
        return self._rule.is_stable(self._base + path)

    def choices(self) -> Iterable[Any]:
        return self._rule.choices()


@user_facing
def prefix(
    node: Any,
    filter_map: Mapping[Any, Any] | Callable[[Path, Any], Any],
    /,
    *,
    graph: bool | None = None,
) -> Any:
    """A prefix for `node`, to pass in `in_axes`, `out_shardings` and the like.

    Each Variable or array gets the value of the first filter that matches it, or what the
    function returns for its path and itself. `node` may be abstract.
    """
    if not isinstance(filter_map, Mapping) and not callable(filter_map):
        raise PrefixError(
            f"`prefix` takes a mapping or a function, not a {type(filter_map).__name__}."
        )
    rule = (
        FirstMatch(filter_map.items()) if isinstance(filter_map, Mapping) else _Function(filter_map)
    )
    backend, flat = Flags(graph).mode().backend, walk([node], ["node"])
    layout = flat.layout
    backend.check_inputs(layout)
    paths, chosen = state_paths(layout, layout.roots[0], containers=True), {}
    for index, path in paths.items():
        if layout.entries[index].kind in (kinds.LEAF, *kinds.VARIABLES):
            try:
                chosen[index] = rule.choose(path, flat.objects[index])
            except PrefixError as error:
                raise PrefixError(f"No filter matched `{layout.name(index)}`: {error}") from None
    return backend.build_prefix(flat, chosen, lambda index: _Below(rule, paths.get(index, ())))
