"""`prefix`: axes or shardings for the parts of a module, in a form that every mode takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from compat._core.call.public import public
from compat._core.modes.choice import Flags
from compat._transforms._shared import stored_layers
from compat_engine.adapters.flax import nnx
from compat_engine.backend import Backend
from compat_engine.errors import PrefixError
from compat_engine.objects.layout import Flat, Layout, Place, Slot
from compat_engine.objects.paths import Path, path_keys, path_name, state_paths
from compat_engine.objects.walk import walk
from compat_engine.prefixes.assignment import Conflict
from compat_engine.prefixes.rules import FirstMatch
from compat_engine.prefixes.specs import Rule, Spec

_Occurrence = tuple[str, int, Path]
"""A name, an entry and a path."""


class _Function(Rule):
    def __init__(self, function: Callable[[Path, Any], object]) -> None:
        self._function = function

    def choose(self, path: Path, state: object) -> Spec:
        return self._function(path, state)


class _Below(Rule):
    """A rule for a whole object, applied to one part of it."""

    def __init__(self, rule: Rule, base: Path) -> None:
        self._rule, self._base = rule, base

    def choose(self, path: Path, state: object) -> Spec:
        return self._rule.choose(self._base + path, state)

    def is_stable(self, path: Path) -> bool:
        return self._rule.is_stable(self._base + path)

    def choices(self) -> Iterable[Spec]:
        return self._rule.choices()


def _occurrences(layout: Layout, place: Place, slot: Slot, path: Path) -> Iterator[_Occurrence]:
    """Each module, Variable and array that plain containers lead to, as often as they do."""
    if slot < 0:
        return
    entry = layout.entries[slot]
    if entry.kind.is_node or entry.is_state():
        yield layout.name_at(*place), slot, path
        return
    for at, (key, child) in enumerate(zip(path_keys(entry), entry.slots, strict=True)):
        yield from _occurrences(layout, Place(slot, at), child, (*path, key))


def _choose(flat: Flat, rule: Rule, backend: Backend) -> dict[int, Spec]:
    """As in Flax, a Variable is asked about once for each outermost module that holds it."""
    layout = flat.layout
    claims: dict[int, tuple[str, Spec]] = {}
    for owner, slot, base in _occurrences(layout, Place(-1, 0), layout.roots[0], ()):
        for index, path in state_paths(layout, slot).items():
            name = path_name(owner, path)
            try:
                spec = rule.choose(base + path, flat.objects[index])
            except PrefixError as error:
                raise PrefixError(f"No filter matched `{name}`: {error}") from None
            first_name, first = claims.setdefault(index, (name, spec))
            if first is not spec and first != spec:
                lines = [f"{first_name}: {first}", f"{name}: {spec}"]
                backend.refuse_conflict(Conflict("prefix", layout.entries[index].noun(), lines))
    return {index: spec for index, (_, spec) in claims.items()}


@public
def prefix(
    node: object,
    filter_map: Mapping[Any, object] | Callable[[Path, Any], object],
    /,
    *,
    graph: bool | None = None,
) -> Any:
    """Give the parts of a module different axes or shardings.

    Args:
        node: A module, a Variable or a container of them. It may be abstract.
        filter_map: A mapping from filters to axes or shardings. Each Variable or array gets the
            value of the first filter that matches it, and one must. Or a function
            `(path, variable)` that returns the value. A filter is a type such as `nnx.Param`, a
            tag, a function `(path, variable)`, a tuple of these, or `...` for all the rest. A
            `State` of shardings, as from `nnx.get_named_sharding`, gives each path its own.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        What to put in the place of `node` in `in_axes`, `out_axes`, `in_shardings`, `in_specs` and
        the like. It also covers Variables that the module gains later. Within one module, a shared
        Variable goes by its first path. Two modules in `node` must agree about one that they share.

    Modes:
        The graph modes give a `TreeState` for each module. Tree mode gives a tree shaped like
        `node`, and refuses shared objects. Either result works in every mode.

    Example:
        Make five layers, each with its own kernel, and one bias for all.

        >>> def create(key):
        ...     return nnx.Linear(2, 3, rngs=nnx.Rngs(key))
        >>> keys = jax.random.split(jax.random.key(0), 5)
        >>> axes = compat.prefix(create(keys[0]), {nnx.PathContains("kernel"): 0, ...: None})
        >>> layers = compat.vmap(create, out_axes=axes)(keys)
        >>> layers.kernel[...].shape, layers.bias[...].shape
        ((5, 2, 3), (3,))
    """
    if not isinstance(filter_map, Mapping) and not callable(filter_map):
        raise PrefixError(
            f"`prefix` takes a mapping or a function, not a {type(filter_map).__name__}."
        )
    if isinstance(filter_map, nnx.State):
        by_path = nnx.StateSharding(filter_map)
        filter_map = dict(zip(by_path.filters, by_path.shardings, strict=True))
    rule = (
        FirstMatch(filter_map.items()) if isinstance(filter_map, Mapping) else _Function(filter_map)
    )
    backend, flat = Flags(graph).mode().backend, walk([node], ["node"])
    layout = flat.layout
    backend.check_inputs(layout)
    paths = state_paths(layout, layout.roots[0], containers=True)
    chosen = _choose(flat, rule, backend)
    stored_layers.check_filter(flat, layout.roots[0], rule.choose)
    return backend.build_prefix(flat, chosen, lambda index: _Below(rule, paths.get(index, ())))
