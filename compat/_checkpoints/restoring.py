"""`restore`."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compat._checkpoints.contents import arrays, plain_values, sources
from compat._checkpoints.contents.arrays import Form
from compat._checkpoints.contents.keys import Key, show
from compat._checkpoints.contents.object_tree import ObjectTree, Part
from compat._checkpoints.contents.sources import Rename, Source
from compat._checkpoints.fitting import growing, rng_streams
from compat._checkpoints.fitting.matching import Matching
from compat._checkpoints.fitting.report import Report
from compat._checkpoints.formats import orbax_files, safetensors_files
from compat._checkpoints.storage import directories
from compat._core.call.public import public
from compat._graph import flax_graphs
from compat_engine.adapters import flax as flax_adapter, jax_adapter
from compat_engine.errors import ArgumentError, CheckpointError
from compat_engine.objects.layout import listing

Subtree = str | int | Sequence[str | int] | None
_SEQUENCES = (list, tuple, *flax_graphs.FLAT_STATES)


def _as_key(at: Subtree) -> Key:
    if isinstance(at, (list, tuple)):
        return tuple(map(str, at))
    return () if at is None else tuple(filter(None, str(at).split("/")))


def _require_fit(matching: Matching) -> None:
    report = matching.report
    remedies = {
        "`cast=True` to convert floating dtypes": matching.needs_cast,
        "`rename=` to give saved paths other names": report.extra and report.missing,
        "`rename=` to drop saved paths": report.extra and not report.missing,
        "`strict=False` to restore only what fits": True,
    }
    if report.missing or report.extra or report.mismatched:
        raise CheckpointError(
            f"The source does not fit the target, which is unchanged.\n{report.problems(limit=30)}"
            f"Pass {', or '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, jax.Array) and isinstance(second, jax.Array):
        return bool(jnp.array_equal(arrays.raw(first), arrays.raw(second), equal_nan=True))
    if arrays.is_array(first) and arrays.is_array(second):
        return bool(np.asarray(first).tobytes() == np.asarray(second).tobytes())
    encoded = (repr(plain_values.encode_leaf(value, any_shape=True)) for value in (first, second))
    return len(set(encoded)) == 1


def _was_ref(leaf: Part, source: Source, key: Key) -> bool:
    """An abstract array does not show it. Its Variable does, or else the source."""
    for entry, _ in leaf.way_up():
        if issubclass(entry.cls, flax_adapter.Variable):
            return flax_adapter.wants_ref(entry.aux)
    return bool((stored := source.types.get(key)) and stored.form is Form.REF)


def _read(source: Source, tree: ObjectTree, matching: Matching) -> dict[Part, object]:
    pairs = [(part, key) for part, keys in matching.keys.items() for key in keys]
    read = iter(source.read(r for pair in pairs for r in growing.requests(source, *pair)))
    values = rng_streams.derive(matching.derivations, source)
    for part, keys in matching.keys.items():
        built = (growing.build(source, key, read) for key in keys)
        first, *others = (
            x.like(part.obj) if isinstance(x, plain_values.Member) else x for x in built
        )
        if all(_are_equal(first, other) for other in others):
            values[part] = first
        else:
            names = " and ".join(map(show, keys))
            matching.report.mismatched[show(part.key)] = f"it is tied, but {names} differ"
    for leaf in tree.leaves:
        if leaf.type and jax_adapter.is_abstract(leaf.obj):
            if not leaf.type.bytes:  # Orbax cannot store it
                empty = np.empty(leaf.type.shape, leaf.type.dtype)
                values[leaf] = arrays.placed_like(empty, leaf.obj, show(leaf.key))
            key = matching.keys.get(leaf, [()])[0]
            if leaf in values and _was_ref(leaf, source, key):
                values[leaf] = jax_adapter.new_ref(values[leaf])
    return values


def _values_for(
    tree: ObjectTree, at: Key, strict: bool, rename: Rename | None, cast: bool, source: Source
) -> tuple[dict[Part, object], Report]:
    source, changes = source.renamed(rename, at) if rename else (source, {})
    matching = Matching(source, tree, at, cast)
    if strict:
        _require_fit(matching)
    values = _read(source, tree, matching)
    if strict:
        _require_fit(matching)  # the values of tied weights are known only now
    for old, new in changes.items():
        if new is None:
            matching.report.dropped[old] = "`rename` gave None"
        else:
            matching.report.renamed[old] = new
    return values, matching.report


@public
def restore(
    source: directories.Location | Mapping[Any, Any],
    target: object,
    *,
    at: Subtree = None,
    strict: bool = True,
    rename: Rename | None = None,
    cast: bool = False,
) -> Report:
    """Fill some objects in place with state that was saved on any Flax from 0.10.2.

    All is read before anything is written, so after an error the target is as it was. With several
    processes, all must call it. It never unpickles. See docs/checkpoints.md.

    Args:
        source: An Orbax directory, a `.safetensors` file or the index of a set of them, a `State`,
            or a mapping that is nested or has flat keys such as "layers.0.kernel".
        target: A module, an optimizer or a container of them. Each array is read onto the sharding
            of the one that it replaces. An abstract target, from `eval_shape`, saves memory.
        at: The part of the source to use, such as "model", "model/encoder" or ("layers", 0).
        strict: Whether an array that is missing, extra, or of another shape or dtype is a
            `CheckpointError`. If not, it is left as it is and reported.
        rename: A function from each path of the source, below `at` and joined by "/", to a path of
            the target, or to None to drop it.
        cast: Whether a floating array takes the floating dtype of the target's.

    Returns:
        A report to print. It has the number of arrays `restored`, and by path what was `renamed`,
        `derived`, `copied`, `dropped` or `kept`, and what was `missing`, `extra` or `mismatched`.

    Modes:
        Nothing differs. What is shared in the target stays shared.

    Example:
        >>> layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> saved = {"model": {"bias": {"value": jnp.arange(3.0)}}}
        >>> compat.restore(saved, layer, at="model", strict=False)
        Restored 1 array.
        Missing from the source:
          kernel
        >>> layer.bias[...].tolist()
        [0.0, 1.0, 2.0]
    """
    if not (isinstance(source, (str, os.PathLike, Mapping)) or type(source) in _SEQUENCES):
        raise ArgumentError(
            f"`source` is a {type(source).__name__}. Pass a directory, a `State` or a nested "
            "mapping first, and then the target."
        )
    if not (rename is None or callable(rename)):
        raise ArgumentError(
            f"`rename` is a {type(rename).__name__}. Pass a function, such as "
            "`lambda path: names.get(path, path)`."
        )
    tree = ObjectTree(target, "target", is_saved=False)
    use = functools.partial(_values_for, tree, _as_key(at), strict, rename, cast)
    if not isinstance(source, (str, os.PathLike)):
        values, report = use(sources.in_memory(source))
    elif file := safetensors_files.find(source):
        values, report = use(safetensors_files.source_of(file))
    else:
        values, report = directories.read(source, lambda path: use(orbax_files.source_of(path)))
    if report.kept:
        message = f"The source cannot hold these, so they keep their values:{listing(report.kept)}"
        warnings.warn(message.rstrip(), stacklevel=4)
    tree.fill(values)
    report.restored = len(values)
    filled = {inner for part in values for inner in part.below()}
    if any(jax_adapter.is_abstract(leaf.obj) and leaf not in filled for leaf in tree.leaves):
        report.hint += (
            "What was not restored is still abstract. Give it values before you use it.\n"
        )
    return report
