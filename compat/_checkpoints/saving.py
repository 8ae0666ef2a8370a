"""`save`."""

import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from compat._checkpoints import arrays, directories
from compat._checkpoints.holdings import Holdings
from compat._core.public import public
from compat._graph import flax_graphs, nodes
from compat_engine.adapters import jax_adapter
from compat_engine.errors import CheckpointError
from compat_engine.objects.layout import listing


def _storable(leaf: Any, name: str) -> Any:
    value = nodes.plain_value(leaf)
    if jax_adapter.is_abstract(value):
        raise CheckpointError(f"`{name}` is abstract: it has no values to save.")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise CheckpointError(f"`{name}` was deleted, probably by donation, and cannot be saved.")
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise CheckpointError(f"`{name}` has more than 64 bits, and cannot be saved.")
    if getattr(value, "weak_type", False) and not value.shape:
        return value.item()  # so that it comes back weakly typed
    value = arrays.raw(value)
    is_local = isinstance(value, jax.Array) and value.is_fully_addressable
    # With several processes, Orbax takes no JAX array that lies on one of them.
    on_host = isinstance(value, np.generic) or (is_local and jax.process_count() > 1)
    return np.asarray(value) if on_host else value


def _check_processes_agree(values: dict[int, Any], held: Holdings) -> None:
    """Only the first process writes what is not a global array."""
    local = [leaf for leaf, value in values.items() if not isinstance(value, jax.Array)]
    sums = np.array([0, *(zlib.crc32(np.asarray(values[leaf]).tobytes()) for leaf in local)], "u4")
    gathered = multihost_utils.process_allgather(sums)
    differs = (gathered != gathered[0]).any(axis=0)[1:]
    if names := [held.layout.name(leaf) for leaf, d in zip(local, differs, strict=True) if d]:
        raise CheckpointError(
            f"These differ between the processes, and only one value could be kept:{listing(names)}"
            "Make each a global array, or leave it out."
        )


def _tree(held: Holdings) -> dict[str, Any]:
    stored = [leaf for leaf, array_type in held.types.items() if array_type.bytes]
    if not stored:
        raise CheckpointError("`node` holds no arrays, so there is nothing to save.")
    names: dict[str, int] = {}
    for leaf in stored:
        if (other := names.setdefault(".".join(held.keys[leaf]), leaf)) != leaf:
            raise CheckpointError(
                f"`{held.layout.name(other)}` and `{held.layout.name(leaf)}` would have the same "
                "name in a checkpoint. Rename one."
            )
    values = {leaf: _storable(held.objects[leaf], held.layout.name(leaf)) for leaf in stored}
    if jax.process_count() > 1:
        if jax.__version_info__ < (0, 5):
            raise CheckpointError(
                "Orbax needs JAX 0.5 to save from several processes. Upgrade JAX."
            )
        _check_processes_agree(values, held)
    state = flax_graphs.nest([(held.keys[leaf], value) for leaf, value in values.items()])
    return dict(state.raw_mapping)


@public
def save(path: directories.Location, node: object, *, overwrite: bool = False) -> None:
    """Write the arrays of some objects, random streams included, as a plain Orbax checkpoint.

    It returns when the checkpoint is complete. With several processes, all must call it.

    Args:
        path: A directory that is new or empty.
        node: A module, an optimizer, a `State`, or a container of them and of arrays and numbers.
            Static attributes are not saved.
        overwrite: Whether a checkpoint at `path` is replaced, with all that its directory holds. It
            stays whole until the new one is. Anything else at `path` is never replaced.

    Modes:
        Nothing differs. A shared Variable is stored once, under its first path in sorted order.

    Example:
        >>> import tempfile
        >>> layer, other = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     compat.save(f"{folder}/step-1", layer)
        ...     print(compat.restore(f"{folder}/step-1", other))
        Restored 2 arrays.
    """
    directories.write(path, _tree(Holdings(node, "node")), overwrite)
