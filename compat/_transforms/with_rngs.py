"""`with_rngs`: a copy whose RNG streams are split, broadcast or forked."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

import jax.numpy as jnp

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
    splitter,
)
from compat_engine.adapters import flax as flax_adapter
from compat_engine.errors import ArgumentError
from compat_engine.objects.paths import Path
from compat_engine.prefixes.rules import Filter

A = TypeVar("A")


class _Rule(NamedTuple):
    test: Filter
    derive: Derive


@overload
def with_rngs(
    *,
    split: Mapping[Any, Splits] | Splits | None = ...,
    fork: object = ...,
    broadcast: Mapping[Any, Splits] | Splits | None = ...,
    only: Filter = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
) -> Callable[[F], F]: ...
@overload
def with_rngs(
    node: A,
    /,
    *,
    split: Mapping[Any, Splits] | Splits | None = ...,
    fork: object = ...,
    broadcast: Mapping[Any, Splits] | Splits | None = ...,
    only: Filter = ...,
    graph: bool | None = ...,
    graph_updates: bool | None = ...,
) -> A: ...
@public
def with_rngs(
    node: object = NO_NODE,
    /,
    *,
    split: Mapping[Any, Splits] | Splits | None = None,
    fork: object = None,
    broadcast: Mapping[Any, Splits] | Splits | None = None,
    only: Filter = True,
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Any:
    """Make a copy whose RNG streams are split, broadcast or forked.

    Each changed stream of the original advances by one draw. Of `split`, `broadcast` and `fork`,
    the first that covers a stream applies. It is an error if two of them name it by a filter other
    than `...`.

    Args:
        node: An `Rngs`, or any module or container that holds streams. Leave it out to get a
            decorator.
        split: A number or a shape of independent keys for each stream, or a mapping from filters,
            such as tags, to these.
        fork: A filter, or a list of filters, for the streams that get one fresh key.
        broadcast: As `split`, but all the keys of a stream are the same.
        only: A filter for the streams that may be changed at all. The default is all.
        graph: False for tree mode, True for a graph mode. None follows `set_graph_mode`.
        graph_updates: True for legacy mode, False for shared. None follows `set_graph_updates`.

    Returns:
        A new node that shares all other Variables with `node`. Without `node`, a decorator that
        changes the streams in a function's arguments for the time of each call.

    Modes:
        The result is a new node in every mode. Tree mode refuses a `node` with shared objects.

    Example:
        >>> rngs = nnx.Rngs(params=0, dropout=1)
        >>> batch = compat.with_rngs(rngs, split={"params": 4}, broadcast={"dropout": 4})
        >>> keys = batch.params.key[...], batch.dropout.key[...]
        >>> [bool(key[0] == key[1]) for key in keys]
        [False, True]
        >>> rngs.params.key[...].shape
        ()
    """

    def broadcaster(shape: Splits) -> Derive:
        return lambda key: jnp.broadcast_to(key, shape)

    forks = [] if fork is None else fork if isinstance(fork, (list, tuple)) else [fork]
    rules = [
        [] if split is None else [_Rule(t, splitter(s)) for t, s in by_filter(split).items()],
        []
        if broadcast is None
        else [_Rule(t, broadcaster(s)) for t, s in by_filter(broadcast).items()],
        [_Rule(test, splitter(None)) for test in forks],
    ]

    def applies(test: Filter, path: Path, stream: Stream) -> bool:
        # Old streams have no tag of their own, but their keys do.
        subject = stream.key if isinstance(test, str) else stream
        return bool(flax_adapter.to_predicate(test)(path, subject))

    def choose(path: Path, stream: Stream) -> Derive | None:
        firsts = (
            next((r for r in group if applies(r.test, path, stream)), None) for group in rules
        )
        found = [rule for rule in firsts if rule] if applies(only, path, stream) else []
        if len([test for test, _ in found if test not in (..., True)]) > 1:
            raise ArgumentError(
                f"The stream at {path} matches multiple rules: {[test for test, _ in found]}. "
                "Name it in only one of `split`, `broadcast` and `fork`."
            )
        return found[0].derive if found else None

    options = split, fork, broadcast, only
    return apply(node, choose, Flags(graph, graph_updates), options, may_be_in_place=False)
