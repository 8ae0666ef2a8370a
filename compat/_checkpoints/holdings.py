"""The arrays that some objects hold, by the paths that they have in a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from compat._checkpoints.arrays import ArrayType
from compat_engine.adapters import flax_adapter, jax_adapter
from compat_engine.changes.changes import Changes
from compat_engine.changes.write_back import plan_of, write_back
from compat_engine.errors import ArgumentError
from compat_engine.objects import kinds
from compat_engine.objects.paths import path_keys, state_paths
from compat_engine.objects.walk import walk

Key = tuple[str, ...]
"""A path with every step as text, since some formats keep integers and others do not."""

VALUE = "value"
"""The step into a Variable. A stored `State` has it, and a pure dict does not."""
_RENAMED = {"rngs": "to_nnx__rngs", "to_nnx__rngs": "rngs"}


def without_value(key: Key) -> Key:
    return key[:-1] if key[-1:] == (VALUE,) and len(key) > 1 else key


def show(key: Key) -> str:
    return "/".join(without_value(key))


class Reached(NamedTuple):
    """How far a stored path leads."""

    entry: int
    rest: Key
    is_renamed: bool = False


class Holdings:
    """Shared objects are allowed in every mode, and are stored once."""

    def __init__(self, node: object, name: str) -> None:
        if jax_adapter.is_tracing():
            raise ArgumentError("Files cannot be used inside a transform. Make the call outside.")
        self._flat = walk([node], [name])
        self.layout, self.objects = self._flat.layout, self._flat.objects
        self.root = self.layout.roots[0]
        if self.root < 0 or self.layout.entries[self.root].kind is kinds.LEAF:
            raise ArgumentError(
                f"`{name}` is a {type(node).__name__}. Pass a module, an optimizer, or a dict or "
                "list of them."
            )
        self.types = {leaf: ArrayType.of(self.objects[leaf]) for leaf in self.layout.leaves}
        for leaf, array_type in self.types.items():
            if array_type.dtype is None or array_type.dtype.kind in "OSUMm":
                raise ArgumentError(
                    f"`{self.layout.name(leaf)}` is a {type(self.objects[leaf]).__name__}, and a "
                    "checkpoint holds only arrays of numbers, and numbers. Leave it out."
                )
        self._children: dict[int, dict[str, int]] = {}

    @functools.cached_property
    def keys(self) -> dict[int, Key]:
        """The path of each entry."""
        paths = state_paths(self.layout, self.root, containers=True)
        for index, (parent, position) in enumerate(self.layout.places):
            if index not in paths:  # inside a Variable
                paths[index] = *paths[parent], self.layout.entries[parent].keys[position]
        return {index: tuple(map(str, path)) for index, path in paths.items()}

    def children(self, index: int) -> dict[str, int]:
        if index not in self._children:
            entry = self.layout.entries[index]
            pairs = zip(path_keys(entry), entry.slots, strict=True)
            self._children[index] = {str(key): slot for key, slot in pairs if slot >= 0}
        return self._children[index]

    def follow(self, key: Key, start: int) -> Reached:
        """Any path to a shared object leads to it. It ends at a leaf if one fits."""
        stack = [farthest := Reached(start, key)]
        while stack:
            index, rest, is_renamed = here = stack.pop()
            if not rest and index in self.types:
                return here
            farthest = min(farthest, here, key=lambda reached: len(reached.rest))
            children, cls = self.children(index), self.layout.entries[index].cls
            if VALUE in children and flax_adapter.is_state_leaf_class(cls):
                stack.append(Reached(children[VALUE], rest, is_renamed))
            is_bridge = issubclass(cls, flax_adapter.nnx.bridge.ToNNX)
            if rest and rest[0] in children:
                stack.append(Reached(children[rest[0]], rest[1:], is_renamed))
            elif rest and is_bridge and _RENAMED.get(rest[0]) in children:
                stack.append(Reached(children[_RENAMED[rest[0]]], rest[1:], True))
        return farthest

    def fill(self, values: Mapping[int, Any]) -> None:
        """Give these leaves new values, or raise before the first write."""
        refs = {leaf for leaf in values if jax_adapter.is_ref(self.objects[leaf])}
        writes = tuple(sorted(values.keys() - refs))
        entries = enumerate(self.layout.entries)
        tuples = frozenset(index for index, entry in entries if issubclass(entry.cls, tuple))
        changes = Changes(self.layout, self.layout, writes, tuples)
        if self.root in plan_of(changes).replaced:
            raise ArgumentError(
                "`target` is a tuple with a bare array or number in it, which cannot be replaced "
                "in place. Pass a list or a dict."
            )
        write_back(self._flat, changes, [values[leaf] for leaf in writes])
        for leaf in refs:
            self.objects[leaf][...] = values[leaf]
