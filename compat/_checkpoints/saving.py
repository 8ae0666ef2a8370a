"""`save`."""

from compat._checkpoints.formats import manifest, orbax_files
from compat._checkpoints.storage import directories
from compat._core.call.public import public


@public
def save(path: directories.Location, node: object, *, overwrite: bool = False) -> None:
    """Write the state of some objects, random streams included, as an Orbax checkpoint.

    It returns when the checkpoint is complete. With several processes, all must call it.

    Args:
        path: A directory that is new or empty.
        node: A module, an optimizer, a `State`, or a container or dataclass of them and of arrays,
            numbers, text, None and random generators. Anything else is refused. A module's static
            attributes are no state, and are not saved.
        overwrite: Whether a checkpoint at `path` is replaced. It stays whole until the new one is.
            Anything else at `path` is never replaced.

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
    folder, snapshot = directories.writable(path), manifest.take(node)
    directories.write(folder, lambda staging: orbax_files.write(staging, snapshot), overwrite)
