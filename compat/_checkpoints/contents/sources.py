"""What can be restored from: a table of values by path, whose arrays are read when asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from compat._checkpoints.contents import arrays, plain_values
from compat._checkpoints.contents.arrays import ArrayType, Form
from compat._checkpoints.contents.keys import VALUE, Key, after, show, split, without_value
from compat._graph import flax_graphs, nodes
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import ArgumentError, CheckpointError


class InFile(NamedTuple):
    type: ArrayType
    name: Any
    """What the file calls it."""


Rename = Callable[[str], str | None]
Loader = Callable[[Mapping[InFile, Any]], Iterable[tuple[InFile, Any]]]
"""Given the array that each will replace, yields its data, on the host or already on devices."""


@dataclasses.dataclass
class Source:
    values: dict[Key, object] = dataclasses.field(default_factory=dict)
    containers: dict[Key, Any] = dataclasses.field(default_factory=dict)
    """The lists, dicts and the like that can be made anew. Only their keys count."""
    aliases: dict[Key, Key] = dataclasses.field(default_factory=dict)
    """For each further path to a shared array, the one that it has in `values`."""
    load: Loader = lambda likes: ()
    layout: int | None = None
    """If `save` wrote it."""
    is_from_later_flax: bool = False
    """Whether it is known to be from Flax 0.11 or later."""

    def add(self, tree: object, key: Key = (), *, tuples_are_paths: bool = False) -> None:
        if isinstance(tree, flax_adapter.Node):
            raise ArgumentError(
                f"`source` has a {type(tree).__name__} at `{show(key)}`. Pass its `compat.state`."
            )
        items = _items(tree)
        if items is None:
            self._add_value(key, nodes.plain_value(tree))
            return
        is_flat = tuples_are_paths and any(type(name) is tuple for name in items)
        if type(tree) in plain_values.CONTAINERS and not is_flat:
            self.containers[key] = tree
        for name, child in items.items():
            steps = name if is_flat and type(name) is tuple else (name,)
            self.add(child, (*key, *map(str, steps)), tuples_are_paths=tuples_are_paths)

    def _add_value(self, key: Key, value: object) -> None:
        if key in self.values:
            raise CheckpointError(f"`source` has `{show(key)}` twice, under two spellings.")
        if jax_adapter.is_abstract(value):
            raise CheckpointError(f"`source` is abstract at `{show(key)}`: it has no values.")
        if isinstance(value, jax.Array) and value.is_deleted():
            raise CheckpointError(f"`source` was deleted at `{show(key)}`, probably by donation.")
        self.values[key] = value

    @functools.cached_property
    def types(self) -> dict[Key, ArrayType | None]:
        """None for what is no array and no number."""
        described = InFile, plain_values.InlineArray
        return {
            key: value.type if isinstance(value, described) else ArrayType.of(value)
            for key, value in self.values.items()
        }

    def renamed(self, rename: Rename, at: Key) -> tuple["Source", dict[str, str | None]]:
        """With new paths below `at`. Also returns what became of each path that changed."""
        changes: dict[str, str | None] = {}
        olds: dict[Key, Key] = {}
        for old in (*self.values, *self.aliases, *(k for k, c in self.containers.items() if not c)):
            key, bare = old, without_value(old)
            if rest := after(at, bare):
                path = "/".join(split(rest))
                if (new := rename(path)) is not None and not isinstance(new, str):
                    raise ArgumentError(f"`rename` gave {new!r} for `{path}`. Return text or None.")
                if new != path:
                    changes[path] = new
                    if new is None:
                        continue
                    key = *at, *filter(None, new.split("/")), *old[len(bare) :]
            if olds.setdefault(key, old) != old:
                raise ArgumentError(
                    f"`rename` takes both `{show(olds[key])}` and `{show(old)}` to `{show(key)}`. "
                    "Return None for one."
                )
        result = dataclasses.replace(self, values={}, containers={}, aliases={})
        homes = {old: key for key, old in olds.items() if old in self.values}
        for key, old in olds.items():
            if old in self.values or old in self.aliases:
                stored = self.aliases.get(old, old)
                if homes.setdefault(stored, key) == key:
                    result.values[key] = self.values[stored]
                else:
                    result.aliases[key] = homes[stored]
            while True:  # a container moves with its items
                if old in self.containers:
                    result.containers.setdefault(key, self.containers[old])
                if not (key and key[-1:] == old[-1:]):
                    break
                key, old = key[:-1], old[:-1]
        return result, changes

    def read(self, requests: Iterable[tuple[Key, object]]) -> list[object]:
        """The value at each path, in the form and the place of the given array, if there is one."""
        results: list[object] = []
        waiting: dict[InFile, list[tuple[int, Key, object]]] = {}
        for number, (key, like) in enumerate(requests):
            value, stored = self.values[key], self.types[key]
            if (
                stored
                and like is None
                and (isinstance(value, InFile) or stored.form != Form.NUMBER)
            ):
                like = stored.like()
            if isinstance(value, InFile):
                waiting.setdefault(value, []).append((number, key, like))
            elif stored and like is not None:
                value = self._placed(key, _copy(value, like), like)
            else:
                value = plain_values.copied(value)
            results.append(value)
        while waiting:  # an array that fills two is read twice, since each needs its own memory
            wanted = {array: places.pop() for array, places in waiting.items()}
            for array, data in self.load({array: like for array, (_, _, like) in wanted.items()}):
                number, key, like = wanted[array]
                results[number] = self._placed(key, data, like)
            waiting = {array: places for array, places in waiting.items() if places}
        return results

    def _placed(self, key: Key, data: object, like: object) -> object:
        stored = self.types[key]
        return arrays.placed_like(data, like, show(key), bool(stored and stored.form is Form.WEAK))


def _items(tree: object) -> Mapping[object, object] | None:
    if isinstance(tree, (InFile, plain_values.InlineArray)):
        return None
    if flax_adapter.is_state_leaf(tree):
        return {VALUE: nodes.plain_value(tree)}
    if isinstance(tree, flax_graphs.FLAT_STATES):
        return dict(tree)
    if isinstance(tree, Mapping):
        return tree
    kind = nodes.container_kind(tree)
    return nodes.children(tree, kind) if kind else None


def _copy(value: object, like: object) -> object:
    """So that neither a donation of the target nor a write to the source reaches the other."""
    value = value.data if isinstance(value, plain_values.InlineArray) else arrays.raw(value)
    if not isinstance(value, jax_adapter.ARRAY_CLASSES):
        return value
    is_free = arrays.sharding_of(like) is None and arrays.sharding_of(value) is not None
    return np.array(value) if is_free else value.copy()  # type: ignore[attr-defined]


def in_memory(tree: object) -> Source:
    """A `State`, or a mapping that is nested or flat."""
    source = Source()
    source.add(tree, tuples_are_paths=True)
    return source
