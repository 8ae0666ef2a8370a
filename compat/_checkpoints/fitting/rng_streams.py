"""Random streams. On Flax 0.10 the layers shared an `Rngs`, and now each has a stream of its own.

The shared one was stored once, under whichever holder came first.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from compat._checkpoints.contents import arrays
from compat._checkpoints.contents.arrays import ArrayType
from compat._checkpoints.contents.keys import VALUE, Key, show, without_value
from compat._checkpoints.contents.object_tree import ObjectTree, Part, Reached
from compat._checkpoints.contents.sources import Source
from compat._checkpoints.fitting.report import Report
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.adapters.flax import nnx

_PARTS = ("key", "count")
_LAYERS = (nnx.RngStream, *flax_adapter.KEPT_RNGS)


def is_stream_part(key: Key) -> bool:
    return without_value(key)[-1] in _PARTS


class Stream(NamedTuple):
    """One of the target's."""

    part: Part
    leaves: tuple[Part, ...]
    """Its key and its count."""
    is_in_rngs: bool
    names: list[str]
    """Those of the saved streams that it may have drawn from, the likeliest first."""


class Derivation(NamedTuple):
    stream: Stream
    saved: tuple[Key, ...]
    path: Key


class Streams:
    """Finds a saved stream for each that has none."""

    def __init__(
        self, tree: ObjectTree, source: Source, at: Key, loose: Mapping[Key, Reached]
    ) -> None:
        self._tree, self._source, self._stored, self._at = tree, source, source.types, at
        self._saved = _saved_streams(source.types)
        self._homeless = {
            path: loose[parts[0]].part
            for path, parts in self._saved.items()
            if all(part in loose for part in parts) and self._was_in_layer(loose[parts[0]])
        }
        self.old_keys: list[Key] = []
        """The stored paths that only the old layout has, once it is settled."""

    def settle(self, keys: dict[Part, list[Key]], report: Report) -> list[Derivation]:
        """Adds to `keys` the streams that go on as they were. The others are to be derived."""
        derivations, claims = [], self._claims(keys)
        for path, claimants in claims.items():
            heir = self._heir(path, claimants)
            for stream in claimants:
                place = stream.part.key
                if stream is heir:
                    report.renamed[show(path)] = "/".join(place)
                    for leaf, part in zip(stream.leaves, self._saved[path], strict=True):
                        keys[leaf].append(part)
                else:
                    report.derived["/".join(place)] = show(path)
                    derivations.append(Derivation(stream, self._saved[path], (*self._at, *place)))
        for path, holder in self._homeless.items():
            if path not in claims and not isinstance(holder.obj, _LAYERS):
                continue
            self.old_keys += self._saved[path]
            if path not in claims:
                report.dropped[show(path)] = "the layer no longer keeps this stream"
        return derivations

    def _was_in_layer(self, reached: Reached) -> bool:
        holder, steps = reached.part.obj, without_value(reached.rest)[:-1]
        if isinstance(holder, nnx.RngStream):
            return len(steps) == 1
        # A module of the user's may have left its `Rngs` to the one that holds it.
        holders = _LAYERS if self._source.is_from_later_flax else (*_LAYERS, nnx.Module)
        return isinstance(holder, holders) and len(steps) == 2 and steps[0] == "rngs"

    def _claims(self, keys: Mapping[Part, object]) -> dict[Key, list[Stream]]:
        claims: dict[Key, list[Stream]] = defaultdict(list)
        has_own = self._source.is_from_later_flax or any(p[-1] == "rngs" for p in self._saved)
        if has_own and not self._homeless:
            return claims  # its layers had streams of their own, so what it lacks is missing
        for part in self._tree.parts:
            if isinstance(part.obj, nnx.RngStream):
                stream = self._describe(part)
                is_empty = not any(leaf in keys for leaf in stream.leaves)
                if is_empty and (path := self._origin(stream)):
                    claims[path].append(stream)
        return claims

    def _describe(self, part: Part) -> Stream:
        leaves = tuple(self._tree.follow((name,), part).part for name in _PARTS)
        holder = part.parent and part.parent.obj
        if isinstance(holder, nnx.Rngs):
            return Stream(part, leaves, True, [part.key[-1]])
        usual = "dropout" if isinstance(holder, nnx.MultiHeadAttention) else None
        tag = flax_adapter.metadata(part.obj.key).get("tag")
        names = [getattr(holder, "rng_collection", usual), tag, "default"]
        return Stream(part, leaves, False, [name for name in names if name])

    def _origin(self, stream: Stream) -> Key | None:
        """In its own layer if there are any, and else as near as possible."""
        width = _shape_of(stream.leaves[0].type)[-1:]
        place = *self._at, *stream.part.key

        def distance(path: Key) -> tuple[bool, int, int]:
            shared = max(n for n in range(len(path)) if path[:n] == place[:n])
            return (
                self._homeless.get(path) is not stream.part,
                -shared,
                stream.names.index(path[-1]),
            )

        candidates = (
            path
            for path, (key, _) in self._saved.items()
            if path[-1] in stream.names and self._shape(key)[-1:] == width
            if not stream.is_in_rngs or path in self._homeless or key[: len(self._at)] != self._at
        )
        return min(candidates, key=distance, default=None)

    def _shape(self, key: Key) -> tuple[int, ...]:
        return _shape_of(self._stored[key])

    @functools.cached_property
    def _repeated(self) -> set[Key]:
        """Each `nnx.state` stores a shared stream anew. An optimizer's is only its model's."""
        values = _on_host(self._source, self._saved.values())
        groups: dict[object, list[Key]] = defaultdict(list)
        for path, parts in self._saved.items():
            models = (path[:at] for at, step in enumerate(path) if step == "model")
            is_optimizers = any(self._is_optimizer(holder) for holder in models)
            data = tuple(values[part].tobytes() for part in parts)
            groups[is_optimizers, path[-1], data].append(path)
        return {path for group in groups.values() if len(group) > 1 for path in group}

    def _is_optimizer(self, path: Key) -> bool:
        steps = (self._stored.get((*path, "step", *last)) for last in ((), (VALUE,)))
        return any(step and step.dtype == "u4" for step in steps)

    def _heir(self, path: Key, claimants: list[Stream]) -> Stream | None:
        """The one that goes on with the saved stream itself, so that its draws stay the same."""
        heirs = [stream for stream in claimants if stream.is_in_rngs] or claimants
        if path not in self._homeless or len(heirs) > 1:
            return None
        if not heirs[0].is_in_rngs and path in self._repeated:
            return None
        wanted = [_shape_of(leaf.type) for leaf in heirs[0].leaves]
        return heirs[0] if wanted == list(map(self._shape, self._saved[path])) else None


def _shape_of(array: ArrayType | None) -> tuple[int, ...]:
    return array.shape if array else ()


def _saved_streams(stored: Mapping[Key, ArrayType | None]) -> dict[Key, tuple[Key, ...]]:
    """By its path, where the key and the count of each stream are."""
    keys = {without_value(key): key for key, kind in stored.items() if kind and kind.dtype == "u4"}
    paths = (key[:-1] for key in keys if key[-1] == "key" and len(key) > 1)
    return {p: (keys[(*p, "key")], keys[(*p, "count")]) for p in paths if (*p, "count") in keys}


def _on_host(source: Source, streams: Iterable[tuple[Key, ...]]) -> dict[Key, Any]:
    likes = {part: np.empty(0, np.uint32) for parts in streams for part in parts}
    return dict(zip(likes, source.read(likes.items()), strict=True))


def derive(derivations: list[Derivation], source: Source) -> dict[Part, object]:
    """Each key depends on the saved key and count and on its own path, and on nothing else."""
    saved = _on_host(source, (each.saved for each in derivations))
    values: dict[Part, object] = {}
    for stream, (saved_key, saved_count), path in derivations:
        like_key, like_count = (leaf.obj for leaf in stream.leaves)
        *shape, width = _shape_of(stream.leaves[0].type)
        salt = np.frombuffer(hashlib.sha256("/".join(path).encode()).digest()[:8], "<u4")
        with jax_adapter.plain_settings():
            key = arrays.as_key(saved[saved_key].reshape(-1, width)[0], like_key)
            for number in (saved[saved_count].flat[0], *salt):
                key = jax.random.fold_in(key, number)
            data = np.array(arrays.raw(jax.random.split(key, tuple(shape)) if shape else key))
        values[stream.leaves[0]] = arrays.placed_like(data, like_key, show(path))
        zeros = np.zeros(like_count.shape, like_count.dtype)
        values[stream.leaves[1]] = arrays.placed_like(zeros, like_count, show(path))
    return values
