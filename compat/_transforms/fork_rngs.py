"""`fork_rngs`: fresh keys for RNG streams."""

from collections.abc import Callable, Mapping
from typing import Any, overload

from compat._core.call.public import public
from compat._core.function import F
from compat._core.modes.choice import Flags
from compat._transforms._shared.rng_streams import (
    NO_NODE,
    Derive,
    Splits,
    Stream,
    apply,
    by_filter,
    matches,
    splitter,
)
from compat_engine.objects.paths import Path


@overload
def fork_rngs(
    *,
    split: Mapping[Any, Splits | None] | Splits | None = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
) -> Callable[[F], F]: ...
@overload
def fork_rngs(
    node: object,
    /,
    *,
    split: Mapping[Any, Splits | None] | Splits | None = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
) -> Any: ...
@public
def fork_rngs(
    node: object = NO_NODE,
    /,
    *,
    split: Mapping[Any, Splits | None] | Splits | None = None,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Give RNG streams fresh keys, at the cost of one draw from each.

    A stream that is already split is refused.

    Args:
        node: An `Rngs`, or any module or container that holds streams. Leave it out to get a
            decorator.
        split: None gives each stream one key. A number or a shape gives each that many. A mapping
            from filters to these applies the first that matches, and leaves other streams alone.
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
        >>> @compat.fork_rngs(split={"noise": 4})
        ... def key_shapes(rngs):
        ...     return rngs.noise.key[...].shape, rngs.params.key[...].shape
        >>> rngs = nnx.Rngs(noise=0, params=1)
        >>> key_shapes(rngs)
        ((4,), ())
        >>> int(rngs.noise.count[...]), int(rngs.params.count[...])
        (1, 0)
    """

    def choose(path: Path, stream: Stream) -> Derive | None:
        shapes = [shape for test, shape in by_filter(split).items() if matches(test, path, stream)]
        return splitter(shapes[0]) if shapes else None

    return apply(node, choose, Flags(graph, graph_updates), split)
