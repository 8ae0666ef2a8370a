"""Saving, restoring and reseeding the keys of the RNG streams inside any objects."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from compat._core.call.public import public
from compat._core.modes.choice import Flags
from compat._transforms._shared.rng_streams import (
    check_may_write,
    checked_walk,
    nnx,
    read,
    restart,
    restore,
    streams_in,
)
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ArgumentError
from compat_engine.objects.paths import Path


@public
def restore_rngs(backups: Iterable[Sequence[Any]], /) -> None:
    """Put RNG streams back as their backups say, in place.

    Args:
        backups: What `backup_keys` returned, or in legacy mode `split_rngs` or `fork_rngs`. The
            first restores only the keys. After the other two, each stream is one draw further on
            than it was before them.

    Modes:
        Nothing differs here. But outside legacy mode `split_rngs` and `fork_rngs` return a new
        node, which needs no restoring and is refused.

    Example:
        >>> rngs = nnx.Rngs(noise=0)
        >>> backups = compat.split_rngs(rngs, splits=4, graph=True, graph_updates=True)
        >>> rngs.noise.key[...].shape
        (4,)
        >>> compat.restore_rngs(backups)
        >>> rngs.noise.key[...].shape, int(rngs.noise.count[...])
        ((), 1)
    """
    if isinstance(backups, flax_adapter.Node):
        raise ArgumentError(
            f"`restore_rngs` takes backups, not a {type(backups).__name__}. Outside legacy mode "
            "`split_rngs` returns a new node and leaves nothing to restore: use that node."
        )
    restore(backups)


@public
def backup_keys(node: object, /, *, graph: bool | None = None) -> list[tuple[Any, Any]]:
    """Save the key of each RNG stream, for `restore_rngs`. The counts of draws are not saved.

    Args:
        node: An `Rngs`, or any module or container that holds streams.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.

    Returns:
        A list of `(stream, key)` pairs.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> rngs = nnx.Rngs(noise=0)
        >>> backups = compat.backup_keys(rngs)
        >>> compat.reseed(rngs, noise=1)
        >>> compat.restore_rngs(backups)
        >>> bool(rngs.noise.key[...] == jax.random.key(0))
        True
    """
    streams = streams_in(checked_walk(node, Flags(graph)))
    return [(stream, read(stream.key)) for _, _, stream in streams]


@public
def reseed(
    node: object,
    /,
    *,
    graph: bool | None = None,
    policy: str | Callable[[Path, Any, tuple[int, ...]], Any] = "scalars_only",
    **stream_keys: object,
) -> None:
    """Restart RNG streams from new seeds, in place.

    Streams with the same tag each get their own key, drawn from that tag's seed.

    Args:
        node: An `Rngs`, or any module or container that holds streams.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        policy: What to do with a stream that is split. "scalars_only" refuses it, and "match_shape"
            splits the new key likewise. A function `(path, key, shape)` is called for every stream
            that is reseeded, and returns the key to use.
        **stream_keys: For each tag, an int or a key. Streams with other tags are left alone, and a
            tag that no stream has is ignored.

    Modes:
        Tree mode raises an `AliasError` for a shared object or a cycle. Nothing else differs.

    Example:
        >>> dropout, x = nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=0)), jnp.ones(32)
        >>> compat.reseed(dropout, dropout=7)
        >>> first = dropout(x).tolist()
        >>> compat.reseed(dropout, dropout=7)
        >>> dropout(x).tolist() == first
        True
    """
    if not callable(policy) and policy not in ("scalars_only", "match_shape"):
        raise ArgumentError(
            f'`policy` is "scalars_only", "match_shape" or a function, not {policy!r}.'
        )
    flat, seeds, keys = checked_walk(node, Flags(graph)), nnx.Rngs(**stream_keys), {}
    for index, path, stream in streams_in(flat):
        tag, shape = flax_adapter.metadata(stream.key)["tag"], read(stream.key).shape
        if tag not in stream_keys:
            continue
        key = seeds[tag]()
        if callable(policy):
            key = policy(path, key, shape)
        elif shape and policy == "scalars_only":
            raise ArgumentError(
                f"Cannot reseed stream `{flat.layout.name(index)}`: it has a non-scalar key, of "
                f'shape {shape}. Pass `policy="match_shape"`.'
            )
        elif shape:
            key = jax.random.split(key, shape)
        keys[index] = key
    is_reshaped = any(key.shape != read(flat.objects[i].key).shape for i, key in keys.items())
    check_may_write(flat, keys, refs_too=is_reshaped)
    for index, key in keys.items():
        restart(flat.objects[index], key)
