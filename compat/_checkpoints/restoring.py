"""`restore`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from compat._checkpoints import arrays, directories, streams
from compat._checkpoints.holdings import Holdings, Key, show
from compat._checkpoints.matching import Matching
from compat._checkpoints.orbax_files import Directory
from compat._checkpoints.report import Report
from compat._checkpoints.sources import InMemory, Source
from compat._core.public import public
from compat._graph import flax_graphs
from compat_engine.adapters import jax_adapter
from compat_engine.errors import ArgumentError, CheckpointError

Subtree = str | int | Sequence[str | int] | None


def _open(source: object) -> Source:
    if isinstance(source, (str, os.PathLike)):
        return Directory(directories.find(source))
    if isinstance(source, Mapping) or type(source) in (list, tuple, *flax_graphs.FLAT_STATES):
        return InMemory(source)
    raise ArgumentError(
        f"`source` is a {type(source).__name__}. Pass a directory, a `State` or a nested mapping "
        "first, and then the target."
    )


def _as_key(at: Subtree) -> Key:
    if isinstance(at, (list, tuple)):
        return tuple(map(str, at))
    return () if at is None else tuple(filter(None, str(at).split("/")))


def _require_fit(report: Report) -> None:
    if problems := report.problems(limit=30):
        raise CheckpointError(
            f"The source does not fit the target, which is unchanged.\n{problems}"
            "Pass `strict=False` to restore only what fits."
        )


def _read(source: Source, held: Holdings, matching: Matching) -> dict[int, Any]:
    read = source.read({k: held.objects[leaf] for leaf, ks in matching.keys.items() for k in ks})
    values = streams.derive(matching.derivations, source, held)
    for leaf, (first, *others) in matching.keys.items():
        copies = (arrays.raw(read[other]) for other in others)
        if all(jnp.array_equal(arrays.raw(read[first]), x, equal_nan=True) for x in copies):
            values[leaf] = read[first]
        else:
            names = " and ".join(map(show, (first, *others)))
            matching.report.mismatched[show(held.keys[leaf])] = f"it is tied, but {names} differ"
    for leaf, array_type in held.types.items():
        if not array_type.bytes:  # Orbax cannot store it
            empty = np.empty(array_type.shape, array_type.dtype)
            values[leaf] = arrays.placed_like(empty, held.objects[leaf])
    return values


@public
def restore(
    source: directories.Location | Mapping[Any, Any],
    target: object,
    *,
    at: Subtree = None,
    strict: bool = True,
) -> Report:
    """Fill some objects in place with state that was saved on any Flax from 0.10.2.

    All is read before anything is written, so after an error the target is as it was. With several
    processes, all must call it. It never unpickles. See docs/checkpoints.md.

    Args:
        source: An Orbax directory, a `State`, or a nested mapping of arrays.
        target: A module, an optimizer or a container of them. Each array is read onto the sharding
            of the one that it replaces. An abstract target, from `eval_shape`, saves memory.
        at: The part of the source to use, such as "model", "model/encoder" or ("layers", 0).
        strict: Whether an array that is missing, extra, or of another shape or dtype is a
            `CheckpointError`. If not, it is left as it is and reported.

    Returns:
        A report to print. It has the number of arrays `restored`, and by path what was `renamed`,
        `derived` or `dropped` for today's layout, and what was `missing`, `extra` or `mismatched`.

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
    opened = _open(source)
    held = Holdings(target, "target")
    matching = Matching(opened, held, _as_key(at))
    report = matching.report
    if strict:
        _require_fit(report)
    values = _read(opened, held, matching)
    if strict:
        _require_fit(report)  # the values of tied weights are known only now
    held.fill(values)
    report.restored = len(values)
    if any(
        jax_adapter.is_abstract(held.objects[leaf]) for leaf in held.types.keys() - values.keys()
    ):
        report.hint += (
            "What was not restored is still abstract. Give it values before you use it.\n"
        )
    return report
