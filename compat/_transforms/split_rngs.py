"""`split_rngs`: an axis of keys for RNG streams."""

from collections.abc import Callable
from typing import Any, overload

import jax

from compat._core.call.public import public
from compat._core.function import F
from compat._core.modes.choice import Flags
from compat._transforms._shared.rng_streams import NO_NODE, Derive, Splits, Stream, apply, matches
from compat_engine.errors import ArgumentError
from compat_engine.objects.paths import Path
from compat_engine.prefixes.rules import Filter


@overload
def split_rngs(
    *,
    splits: Splits,
    only: Filter = ...,
    squeeze: bool = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
) -> Callable[[F], F]: ...
@overload
def split_rngs(
    node: object,
    /,
    *,
    splits: Splits,
    only: Filter = ...,
    squeeze: bool = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
) -> Any: ...
@public
def split_rngs(
    node: object = NO_NODE,
    /,
    *,
    splits: Splits,
    only: Filter = ...,
    squeeze: bool = False,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Give RNG streams a leading axis of independent keys, for `vmap` or `scan` to map.

    The keys come from one draw of each stream. A stream that is already split is refused.

    Args:
        node: An `Rngs`, or any module or container that holds streams. Leave it out to get a
            decorator.
        splits: The number of keys, or a tuple for several axes.
        only: A filter for the streams to split, such as the tag "dropout". The default is all.
        squeeze: Whether to leave the axis out. It needs `splits=1`.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        Without `node`, a decorator. It changes the streams in a function's arguments for the time
        of each call. Afterwards each has advanced by one draw, or not at all if the call failed.
        With `node`, the result depends on the mode.

    Modes:
        The decorator works in every mode. With `node`, legacy mode changes it in place and returns
        backups: pass them to `restore_rngs`, or use them as a `with` block. The other modes return
        a new node that shares all other Variables. Tree mode refuses a `node` with shared objects.

    Example:
        Draw a different mask for each of four rows.

        >>> @compat.split_rngs(splits=4)
        ... @compat.vmap
        ... def drop(dropout, row):
        ...     return dropout(row)
        >>> rows = drop(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jnp.ones((4, 32)))
        >>> len({tuple(row) for row in rows.tolist()})
        4
    """
    if squeeze and splits != 1:
        raise ArgumentError("squeeze=True is only supported for splits=1.")

    def derive(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, splits)
        return keys[0] if squeeze else keys

    def choose(path: Path, stream: Stream) -> Derive | None:
        return derive if matches(only, path, stream) else None

    return apply(node, choose, Flags(graph, graph_updates), (splits, only, squeeze))
