"""Prefixes, the options that give an axis or a sharding to each part of a value."""

import dataclasses
import enum
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import PrefixError
from compat_engine.objects import kinds
from compat_engine.objects.paths import Path

Spec = Any
"""A `Branch`, a `Rule`, or any other value, which then holds for everything below."""


class Unset(enum.Enum):
    ANY = "any"
    """Agrees with every other prefix."""


ANY = Unset.ANY


class Rule:
    """Chooses a prefix for each Variable or array from its path."""

    restarts = False
    """Whether paths start anew at each outermost module, as those of Flax's filters do."""
    legacy_name: str | None = None
    """The name of its class, if it needs graph updates."""
    key: Hashable = None
    """If it is not None, any rule with an equal key chooses alike for one layout, for ever."""

    def choose(self, path: Path, state: object) -> Spec:
        raise NotImplementedError

    def choose_plain(self, path: Path, leaf: object) -> Spec:
        """For an array outside any module."""
        return self.choose(path, leaf)

    def is_stable(self, path: Path) -> bool:
        """Whether the choice depends on nothing but the layout, and so can be remembered."""
        return False

    def choices(self) -> Iterable[Spec]:
        """The prefixes that it is known to give."""
        return ()


@dataclasses.dataclass(eq=False)
class Branch:
    cls: type
    children: dict[object, Spec]
    fallback: Rule | None = None
    """For what a module has gained since `compat.prefix` saw it."""


_built: dict[int, Rule] = {}


def mark_built(module: object, fallback: Rule) -> None:
    """Remember that `compat.prefix` made this module, without adding anything to it."""
    _built[id(module)] = fallback
    weakref.finalize(module, _built.pop, id(module), None)


class Prefix:
    """An option such as `in_axes`, read once."""

    def __init__(self, option: str, tree: object, as_rule: Callable[[object], Rule | None]) -> None:
        self.option, self._as_rule = option, as_rule
        self.rules: list[Rule] = []
        self.values: list[object] = []
        self.foreign_modules: list[str] = []
        self.spec = self._read(tree, ())

    def _read(self, tree: object, above: tuple[object, ...]) -> Spec:
        in_module = any(isinstance(outer, flax_adapter.Node) for outer in above)
        if (rule := tree if isinstance(tree, Rule) else self._as_rule(tree)) is not None:
            self.rules.append(rule)
            self.values += rule.choices()
            return rule
        if (state := flax_adapter.flax_tree_state(tree)) is not None:
            tree = state
        kind = None if tree is None else kinds.kind_of(tree)
        if kind is None or kind.indirect or kind is kinds.SET:
            self.values += [] if in_module else [tree]
            return tree
        if kind is kinds.MODULE and not in_module and id(tree) not in _built:
            self.foreign_modules.append(type(tree).__name__)
        if kind in kinds.VARIABLES or any(tree is outer for outer in above):
            note = " Graph nodes are not allowed as prefixes unless `compat.prefix` built them."
            graph_note = note if in_module else ""
            raise PrefixError(
                f"`{self.option}` holds a {type(tree).__name__}. Variables prefixes are not "
                f"supported: put the prefix itself in the Variable's place.{graph_note}"
                " For a module, use `compat.prefix(module, {filter: prefix})`."
            )
        _, keys, values = kind.split(tree)
        children = {
            flax_adapter.path_key(type(tree), key): self._read(value, (*above, tree))
            for key, value in zip(keys, values, strict=True)
        }
        if fallback := _built.get(id(tree)):
            self.values += fallback.choices()
        return Branch(type(tree), children, fallback)
